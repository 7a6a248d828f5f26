"""Converts a trained model to fewer KV heads (see `converter`), and exports models to Hugging Face."""
