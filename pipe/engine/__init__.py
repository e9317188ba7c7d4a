"""The engine runs in the caller's process: it owns the requests, and keeps the stages busy."""
