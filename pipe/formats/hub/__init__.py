"""These modules fetch models from the Hugging Face hub into its own cache."""
