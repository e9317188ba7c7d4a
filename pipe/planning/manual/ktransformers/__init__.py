"""KTransformers' rule files. Only their placement is taken; no class in them is ever imported."""
