"""The modules of a decoder layer."""
