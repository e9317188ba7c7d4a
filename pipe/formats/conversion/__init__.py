"""The converter turns a Hugging Face checkpoint into a GGUF file."""
