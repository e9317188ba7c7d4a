import os
import subprocess
import sys

import pytest

from pipe.backends.cuda.device import discovery, survey
from pipe.backends.cuda.device.discovery import open_driver, survey_gpus, torch_device
from pipe.backends.cuda.device.driver import DriverError
from pipe.backends.cuda.jit.cache import remembered
from pipe.errors import InputError
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from tests.support.emulator.machine import EmulatedGpu, emulated_gpus, read_log, uuid_of

GIB = 1 << 30


@pytest.fixture
def install(monkeypatch, tmp_path):
    def install(*specifications, visible=None):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        hidden = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
        for name, value in (emulated_gpus(*specifications, log=tmp_path / "log") | hidden).items():
            monkeypatch.setenv(name, value)

    return install


def test_gpus_are_examined_in_another_process(install, tmp_path):
    install(
        GIB,
        2 * GIB,
        EmulatedGpu(3 * GIB, context_bytes=100, rates=(6, 5, 4), arithmetic=(3, 2, 1)),
        visible="2,0",
    )
    first, second = survey_gpus().gpus
    assert first == discovery.Gpu(
        0, "Emulated GPU", uuid_of(2), (7, 5), 3 * GIB, 3 * GIB, 100, 6, 5, 4, 3, 2, 1
    )
    assert (second.index, second.uuid, second.total_bytes) == (1, uuid_of(0), GIB)
    assert os.getpid() not in {entry["pid"] for entry in read_log(tmp_path / "log")}


def test_only_the_gpus_that_were_named_are_opened(install, tmp_path, moe):
    install(GIB, GIB, GIB)
    make_plan(moe, Settings(devices="cuda:1,cpu"))
    assert {entry["uuid"] for entry in read_log(tmp_path / "log")} == {uuid_of(1)}


def test_a_gpu_that_hangs_hides_no_other_and_its_step_is_named(install, monkeypatch, tmp_path):
    monkeypatch.setattr(discovery, "STEP_SECONDS", 8)
    install(GIB, EmulatedGpu(hangs_in="pin", hang_switch=str(tmp_path)), GIB)
    survey = survey_gpus()
    assert [gpu.index for gpu in survey.gpus] == [0, 2]
    assert survey.obstacles == {1: "pinning memory did not end within 8 s"}


def test_the_survey_finds_how_much_can_be_pinned(install):
    install(EmulatedGpu(pin_limit=GIB), GIB)
    limited, free = survey_gpus().gpus
    assert (limited.pin_bytes, free.pin_bytes) == (GIB, None) and "OUT_OF_MEMORY" in limited.pin_reason


def test_under_wsl_pinning_is_capped(install, monkeypatch):
    install(GIB)
    monkeypatch.setattr(survey, "under_wsl", lambda: True)
    *_, report = survey._survey(None, 0, GIB)
    assert report["card"]["pin_bytes"] == 8 * GIB and "WSL2" in report["card"]["pin_reason"]


def test_a_gpu_opens_by_index_or_uuid_only_if_visible(install):
    install(GIB, GIB, GIB, visible=f"{uuid_of(1)[:12]},0,-1,2")
    assert [open_driver(name).identity.uuid for name in (0, 1, uuid_of(0))] == list(map(uuid_of, (1, 0, 0)))
    assert torch_device(0) == "cpu"
    for hidden in (2, uuid_of(2)):
        with pytest.raises(DriverError, match="not among the 2"):
            open_driver(hidden)


def test_absent_and_unusable_gpus_say_why(install):
    install(GIB, EmulatedGpu(obstacle="it is too old"), GIB, visible="0,1")
    survey = survey_gpus()
    assert [survey.gpu(0)] == survey.gpus
    with pytest.raises(InputError, match=r"cuda:1 cannot be used: it is too old\. .*--devices cpu"):
        survey.gpu(1)
    with pytest.raises(InputError, match=r"cuda:2 is not there: only cuda:0 to cuda:1 .*DEVICES=0,1"):
        survey.gpu(2)


def test_a_survey_that_crashes_is_explained(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(discovery.MACHINE_OVERRIDE, "no_such_module")
    assert "No module named 'no_such_module'" in survey_gpus().absence


def test_without_a_driver_nothing_heavy_is_imported():
    script = """
import sys
from pipe.backends.cuda.device import discovery
discovery._has_driver = lambda: False
discovery.subprocess = None
survey = discovery.survey_gpus()
print(survey.gpus, survey.absence, {"torch", "cuda.bindings"} & set(sys.modules))
"""
    environment = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.startswith("[] NVIDIA's driver was not found") and printed.endswith("set()\n")


def test_records_survive_damage_and_a_cache_that_cannot_be_written(monkeypatch, tmp_path):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path))
    make = iter(range(9)).__next__
    assert [remembered("kind", key, make) for key in "aab"] == [0, 0, 1]
    for path in (tmp_path / "cuda/kind").iterdir():
        path.write_bytes(path.read_bytes()[:-1] + b"7")
    assert [remembered("kind", "a", make) for _ in range(2)] == [2, 2]
    monkeypatch.setenv("PIPE_CACHE", str(path))
    assert [remembered("kind", "a", make) for _ in range(2)] == [3, 4]
