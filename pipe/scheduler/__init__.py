"""The scheduler does continuous batching, chunked prefill and prefix caching, on a paged KV cache."""
