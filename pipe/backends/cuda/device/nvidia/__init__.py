"""Real cards, through NVIDIA's libraries."""
