"""Grammars hold an answer to JSON, GBNF, tool calls or a reasoning budget."""
