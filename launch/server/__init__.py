"""This package serves the OpenAI API over HTTP. See docs/guide/server.md."""
