"""These modules turn each op into launches of kernels."""
