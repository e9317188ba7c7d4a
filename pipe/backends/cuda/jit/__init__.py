"""The kernels are compiled at first use; these modules hold their names, text, variants and cache."""
