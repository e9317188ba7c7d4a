import pytest

from pipe.native.loader import OVERRIDE, instruction_sets
from tests.support.random_weights import random_moe


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    """Each instruction set that this machine can run."""
    monkeypatch.setenv(OVERRIDE, request.param)
    return request.param


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return random_moe(tmp_path_factory.mktemp("moe") / "random.gguf")
