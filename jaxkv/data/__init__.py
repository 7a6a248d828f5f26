"""From files and text to token sequences."""
