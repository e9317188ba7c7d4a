"""These modules read GGUF files."""
