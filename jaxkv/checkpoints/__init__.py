"""Models on disk: jaxkv directories and Hugging Face checkpoints."""
