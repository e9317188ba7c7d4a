"""This package works out a manual placement from llama.cpp's flags or a KTransformers rule file."""
