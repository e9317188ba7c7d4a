"""Real GPUs, through NVIDIA's libraries."""
