"""These modules say how each family of transformers models is spelled in GGUF."""
