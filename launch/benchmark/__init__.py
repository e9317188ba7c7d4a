"""This package is `pipe bench`: its sweeps, their figures, and the files that show them."""
