from functools import cache

import pytest

from pipe.formats.conversion.convert import convert
from pipe.formats.gguf.reader import open_gguf
from tests.support.models.architectures import save_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a case's safetensors checkpoint."""
    return cache(lambda case: save_model(case, tmp_path_factory.mktemp(case)))


@pytest.fixture(scope="session")
def converted(saved, tmp_path_factory):
    """A case's checkpoint, as pipe's own converter writes it."""

    @cache
    def converted(case, quant="f32"):
        convert(saved(case), path := tmp_path_factory.mktemp(case) / "model.gguf", quant)
        return open_gguf(path)

    return converted
