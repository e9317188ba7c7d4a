"""This package reads the placement in KTransformers' rule files. It imports no class that they name."""
