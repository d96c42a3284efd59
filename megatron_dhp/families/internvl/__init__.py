"""InternVL3, in transformers' format."""
