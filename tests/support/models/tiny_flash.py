"""Tiny files of the models with sparse attention, with random weights. Each indexer keeps 8 tokens."""

from dataclasses import replace

from bench.support.models.flash_shaped import flash_model_shape
from bench.support.models.random_files import write_shaped
from pipe.formats.gguf.reader import open_gguf

_SIZES = {
    "qwen4exp": ("qwen3.8-flash-next", {"narrowing": 20, "ngram_rows": 500}),
    "deepseek4": ("deepseek-v4-flash", {"narrowing": 32, "layers": 3, "leading_layers": 1}),
}
FLASH_KINDS = list(_SIZES)


def tiny_flash(architecture, folder, **changes):
    name, sizes = _SIZES[architecture]
    shape = flash_model_shape(
        name, short=True, **{"experts": 6, "vocabulary": 101, "budget": 8} | sizes | changes
    )
    write_shaped(path := folder / f"{architecture}.gguf", replace(shape, vocabulary=None))
    return open_gguf(path)
