"""The OpenAI API over HTTP. See docs/server.md."""
