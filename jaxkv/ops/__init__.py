"""Array operations that the cache, attention and the layers are built from."""
