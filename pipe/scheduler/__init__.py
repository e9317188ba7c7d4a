"""The scheduler does continuous batching over a paged KV cache, and handles only integers."""
