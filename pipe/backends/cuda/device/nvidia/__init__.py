"""These modules drive real GPUs, through NVIDIA's libraries."""
