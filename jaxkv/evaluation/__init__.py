"""A model's loss on a text, and its recall of a context."""
