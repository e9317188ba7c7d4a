"""The cheapest model that the `pipe` command can run: random weights, with a tokenizer."""

from dataclasses import replace

from bench.support.models.random_files import write_shaped
from bench.support.models.shaped import TINY


def write_tiny(folder, **sizes):
    write_shaped(path := folder / "tiny.gguf", replace(TINY, **sizes).shape())
    return path
