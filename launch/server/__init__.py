"""This package serves the OpenAI and Anthropic APIs over HTTP. See docs/guide/server.md."""
