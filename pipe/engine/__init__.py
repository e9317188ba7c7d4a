"""The engine runs in the caller's process: it turns requests into micro-batches, and results into tokens."""
