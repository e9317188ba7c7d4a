"""These modules find, open and measure GPUs."""
