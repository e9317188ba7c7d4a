import zlib

import pytest
import torch

from pipe.backends.cuda import loading
from pipe.backends.cuda.device.discovery import open_driver, survey_gpus
from pipe.backends.cuda.device.pinning import NOT_PINNED
from pipe.backends.cuda.selfcheck import at_load
from tests.support.emulator.machine import EmulatedGpu, emulated_gpus, uuid_of

SEEDS = (0, 1, 2)  # each orders the emulator's threads and streams in another way


@pytest.fixture(autouse=True)
def one_torch_thread():
    torch.set_num_threads(1)


@pytest.fixture
def emulate(monkeypatch, tmp_path):
    """Gives this process the GPUs of `emulated_gpus`, and an empty cache."""

    def install(*gpus):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in (emulated_gpus(*gpus) | {"PIPE_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        return [uuid_of(position) for position in range(len(gpus))]

    return install


@pytest.fixture
def unchecked(monkeypatch):
    """Stages load without checking their kernels, which has tests of its own."""
    monkeypatch.setattr(at_load, "require_agreement", lambda trial: None)
    monkeypatch.setattr(loading, "check_kernels", lambda *_: None)


@pytest.fixture
def emulated(emulate, unchecked):
    return emulate(1 << 30, 1 << 29)


def pytest_generate_tests(metafunc):
    if "gpus" in metafunc.fixturenames:
        shifts = SEEDS if metafunc.definition.get_closest_marker("every_seed") else SEEDS[:1]
        emulators = [pytest.param(shift, id=f"emulator{shift}") for shift in shifts]
        metafunc.parametrize("gpus", [*emulators, pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def seed_of(test, shift):
    """A test's cases take the seeds in turn, from one that its name picks."""
    case = sum(index for name, index in test.callspec.indices.items() if name != "gpus")
    return (zlib.crc32(test.originalname.encode()) + case + shift) % len(SEEDS)


@pytest.fixture
def gpus(request, emulate, capsys):
    """Two UUIDs, which are the same on a machine with one GPU. No stage may fall back on them."""
    if request.param != "gpu":
        request.getfixturevalue("unchecked")
        seed = seed_of(request.node, request.param)
        yield emulate(EmulatedGpu(1 << 30, seed=seed), EmulatedGpu(1 << 29, seed=seed))
    else:
        request.getfixturevalue("real_gpu")
        real = survey_gpus().gpus
        yield [real[0].uuid, real[-1].uuid]
    printed = capsys.readouterr().err
    assert loading.FALLBACK not in printed and NOT_PINNED not in printed, printed


@pytest.fixture
def drivers(monkeypatch):
    """Those that stages have opened, in order."""
    opened = []
    monkeypatch.setattr(loading, "open_driver", lambda gpu: opened.append(open_driver(gpu)) or opened[-1])
    return opened


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.support.gpu.stages import SmallModels

    return SmallModels(tmp_path_factory.mktemp("small"))
