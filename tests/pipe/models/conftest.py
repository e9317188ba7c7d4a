from functools import cache

import pytest

from pipe.formats.conversion.convert import convert
from pipe.formats.gguf.reader import open_gguf
from tests.support.models.architectures import CONVERTIBLE, save_model
from tests.support.models.converted import from_llama_cpp


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a case's safetensors checkpoint."""
    return cache(lambda case: save_model(case, tmp_path_factory.mktemp(case)))


@pytest.fixture(scope="session")
def converted(saved, tmp_path_factory):
    """A case's checkpoint, as pipe's own converter writes it if it can, or else as llama.cpp's does."""

    @cache
    def converted(case, quant="f32"):
        if case not in CONVERTIBLE:
            return from_llama_cpp(case, quant)
        convert(saved(case), path := tmp_path_factory.mktemp(case) / "model.gguf", quant)
        return open_gguf(path)

    return converted
