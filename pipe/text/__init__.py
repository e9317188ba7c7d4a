"""Text in and out: tokenizers, chat templates and streaming detokenization."""
