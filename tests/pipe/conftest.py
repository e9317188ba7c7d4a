import pytest

from pipe.native import loader
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from tests.support.intrinsics.build import EMULATED, emulated_kernels
from tests.support.models.random_weights import random_moe


@pytest.fixture(params=[*loader.instruction_sets(), *EMULATED])
def isa(request, monkeypatch):
    """Each instruction set. Those that this checkout cannot run get emulated intrinsics."""
    monkeypatch.setenv(loader.OVERRIDE, request.param)
    if request.param in EMULATED:
        kernels = emulated_kernels(request.param)
        monkeypatch.setattr(loader, "instruction_sets", lambda: [request.param])
        monkeypatch.setattr(loader, "_build", lambda _: kernels)
    return request.param


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return random_moe(tmp_path_factory.mktemp("moe") / "random.gguf")


@pytest.fixture(scope="session")
def base(moe):
    """A plan to make modelled ones from."""
    return make_plan(moe, Settings(devices="cpu", runtime="local"))
