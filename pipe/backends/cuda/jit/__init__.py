"""The kernels are compiled at first use; these modules hold their names, their text and the cache."""
