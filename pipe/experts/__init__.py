"""This package serves offloaded experts: the host's cache, profiles, prefetching, and a stage's slots."""
