"""This package handles text: tokenizers, chat templates, the parsing of answers, and grammars."""
