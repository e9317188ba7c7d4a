"""A GPU whose calls spin for good is noticed under both runtimes. The weights are random."""

import json
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from actors.caller.runtime import run_on_ray
from launch.cli.main import main
from pipe.backends import watchdog
from pipe.backends.cuda.device.discovery import machine, open_driver
from pipe.backends.cuda.device.driver import DriverError
from pipe.backends.cuda.jit.variants import STANDARD
from pipe.backends.cuda.loading import FALLBACK
from pipe.backends.cuda.selfcheck import at_load, selftest
from pipe.backends.watchdog import TIMEOUT_VARIABLE, Watchdog, unwatched, watched
from pipe.engine.local import run_locally
from pipe.errors import InputError, PipelineError
from pipe.planning.planner import make_plan
from pipe.program.batch import Capacity
from pipe.protocol.request import Request
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from tests.support.emulator.machine import CLOCKED, EmulatedGpu
from tests.support.gpu.stages import plan_on, whole_program
from tests.support.pipelines import PROMPT, answer
from tests.support.process_tree import wait_for

REQUEST = {"prompt": PROMPT[:5], "max_tokens": 3, "sampling": SamplingParams(temperature=0)}


@pytest.fixture
def switch(tmp_path, monkeypatch):
    """The GPU hangs while this file exists."""
    monkeypatch.setenv(TIMEOUT_VARIABLE, "2")
    path, earlier = tmp_path / "hang", set(threading.enumerate())
    yield path
    path.unlink(missing_ok=True)
    for thread in set(threading.enumerate()) - earlier:
        if thread.name == "pipe-worker":
            thread.join()


@pytest.mark.parametrize("call", ["await_event", "replay"])
def test_the_local_runtime_fails_its_requests_and_still_closes(models, emulate, unchecked, switch, call):
    gpus = emulate(EmulatedGpu(), EmulatedGpu(hangs_in=call, hang_switch=str(switch)))
    with run_locally(plan_on(models["llama"], gpus)) as coordinator:
        assert answer(coordinator, **REQUEST)
        switch.touch()
        with pytest.raises(PipelineError, match=r"stage 1 .* hung: its GPU has not answered for 2 s"):
            answer(coordinator, **REQUEST)


def test_a_hang_while_loading_ends_the_start(models, emulate, unchecked, switch):
    switch.touch()
    gpus = emulate(EmulatedGpu(hangs_in="await_stream", hang_switch=str(switch)))
    with pytest.raises(PipelineError, match=r"stage 0 .* hung"):
        run_locally(plan_on(models["llama"], gpus)).__enter__()


def test_a_kernel_that_hangs_fails_the_check_at_load(models, emulate, switch):
    switch.touch()
    (gpu,) = emulate(EmulatedGpu(hangs_in="await_stream", hang_switch=str(switch)))
    with closing(open_driver(gpu)) as driver, pytest.raises(DriverError, match="has not answered for 2 s"):
        program = whole_program(models["llama"])
        at_load.examine_in_child(at_load.Trial(driver.identity, program, Capacity(1, 1, 1), STANDARD, ()))


def test_a_hang_while_opening_the_gpu_ends_the_start(models, emulated, switch, monkeypatch):
    def open_gpu(*arguments):
        wait_for(lambda: not switch.exists(), "the end of the test")
        raise DriverError("it is gone")

    switch.touch()
    monkeypatch.setattr(machine(), "open_gpu", open_gpu)
    with pytest.raises(PipelineError, match=r"stage 0 .* hung"):
        run_locally(plan_on(models["llama"], emulated[:1])).__enter__()


def test_the_selftest_reports_a_hang_with_the_checks_before_it(emulate, switch, capsys, monkeypatch):
    monkeypatch.setattr(selftest, "_kernels", lambda driver: iter(()))
    switch.touch()
    emulate(EmulatedGpu(hangs_in="matmul", hang_switch=str(switch)))
    assert main(["selftest", "--devices", "cuda:0", "--json"]) == 1
    *before, last = json.loads(capsys.readouterr().out)["cards"][0]["checks"]
    assert len(before) == 4 and not last["passed"] and "has not answered" in last["detail"]


def test_ray_restarts_the_workers_and_the_request_goes_on(models, emulate, switch, capfd):
    emulate(CLOCKED._replace(hangs_in="replay", hang_switch=str(switch)))
    plan = make_plan(models["granitemoe"], Settings(devices="cuda:0", experts="pool", runtime="ray"))
    with run_on_ray(plan) as coordinator:
        assert FALLBACK not in capfd.readouterr().err  # the torch back end would replay no graph
        switch.touch()
        coordinator.submit(Request(**REQUEST), (tokens := []).append)
        wait_for(lambda: coordinator.outage or coordinator.failure or tokens, "the outage")
        assert "hung: its GPU has not answered for 2 s" in str(coordinator.outage or coordinator.failure)
        switch.unlink()
        wait_for(lambda: len(tokens) == 3, "the answer")
        assert coordinator.epoch == 1 and tokens[-1].finish


def seconds_until_trouble(monkeypatch, each_second=lambda: None, gap=1):
    """Gives a function that looks at its own thread, on a made-up clock."""
    monkeypatch.delenv(TIMEOUT_VARIABLE, raising=False)
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    dog = Watchdog(threading.get_ident())

    def look():
        while clock.now < 1000:
            each_second()
            if dog.trouble():
                return clock.now
            clock.now += gap

    return look


def test_the_limit_is_a_minute_without_progress(monkeypatch):
    assert watched(seconds_until_trouble(monkeypatch))() == 60
    assert watched(seconds_until_trouble(monkeypatch, unwatched()(lambda: None)))() is None
    assert watched(unwatched()(seconds_until_trouble(monkeypatch)))() is None
    assert seconds_until_trouble(monkeypatch)() is None


def test_a_process_that_was_stopped_for_long_is_not_hung(monkeypatch):
    assert watched(seconds_until_trouble(monkeypatch, gap=500))() is None


@pytest.mark.parametrize("text", ["0", "-1", "nan", "soon"])
def test_a_bad_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv(TIMEOUT_VARIABLE, text)
    with pytest.raises(InputError, match=TIMEOUT_VARIABLE):
        watchdog.timeout_seconds()
