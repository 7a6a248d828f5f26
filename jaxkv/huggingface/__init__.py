"""The Hub, and the mapping between Hugging Face configs and `ModelConfig`."""
