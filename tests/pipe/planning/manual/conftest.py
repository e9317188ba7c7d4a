import pytest

from pipe.models.registry import load_model
from tests.support.models.llama4 import random_llama4


@pytest.fixture(scope="session")
def scout(tmp_path_factory):
    """Scout's 48 layers, small and random."""
    return load_model(random_llama4(tmp_path_factory.mktemp("scout") / "model.gguf", layers=48, width=32))
