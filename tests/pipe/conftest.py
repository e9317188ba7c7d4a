import pytest

from pipe.native.loader import OVERRIDE, instruction_sets
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from tests.support.models.random_weights import random_moe


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    """Each instruction set that this machine can run."""
    monkeypatch.setenv(OVERRIDE, request.param)
    return request.param


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return random_moe(tmp_path_factory.mktemp("moe") / "random.gguf")


@pytest.fixture(scope="session")
def base(moe):
    """A plan to make modelled ones from."""
    return make_plan(moe, Settings(devices="cpu", runtime="local"))
