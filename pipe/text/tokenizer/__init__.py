"""The tokenizer turns text into token ids, and back."""
