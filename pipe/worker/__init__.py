"""A worker is the thread or process that runs one stage or one expert pool."""
