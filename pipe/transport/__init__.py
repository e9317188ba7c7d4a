"""Links: how micro-batches pass between stages without going through Ray."""
