"""Settings as plain data: the model, its cache, generation, loading and training."""
