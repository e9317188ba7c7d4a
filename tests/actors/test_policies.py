"""The rules of recovery, with made-up pulses and a scripted supervisor in place of Ray."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from actors import procfs
from actors.caller import recovery
from actors.caller.replanning import Replanner
from actors.cluster.address import cluster_address
from actors.protocol import Heartbeat, Progress, WorkerFailure
from actors.supervisor import actor_group
from actors.supervisor.actor_group import STILL_SECONDS, HangDetector
from actors.worker.runner import Role, Runner
from launch.frontend.planning import _name_for_other_nodes
from pipe.errors import InputError
from pipe.formats.locate import DEFAULT_MODEL
from pipe.settings import Settings
from pipe.transport.network import Network
from pipe.transport.ring import RingListener, RingSender
from tests.support.process_tree import wait_for

SECONDS = range(1, 10 * int(STILL_SECONDS))


def heartbeat(progress, cpu_seconds=0.0):
    return Heartbeat(procfs.Process(1, 1), "", None, progress, cpu_seconds, 0, None)


def first_trouble(pulse_at, seen="asleep"):
    hang_detector = HangDetector(0)
    for now in SECONDS:
        if heard := pulse_at(now):
            hang_detector.hear(heard, now)
        if trouble := hang_detector.trouble(now, lambda: seen):
            return now, trouble
    return None


@pytest.mark.parametrize(
    ("pulse_at", "seen"),
    [
        pytest.param(lambda now: heartbeat(Progress(5, False, 0)), "asleep", id="idle"),
        pytest.param(lambda now: heartbeat(Progress(now, True, 0)), "asleep", id="many turns"),
        pytest.param(lambda now: heartbeat(Progress(5, True, 0), now / 1000), "asleep", id="one long turn"),
        pytest.param(lambda now: heartbeat(Progress(5, True, now // 30)), "asleep", id="slow disk"),
        pytest.param(lambda now: heartbeat(None), "asleep", id="loading"),
        pytest.param(lambda now: now == 1 and heartbeat(None), "asleep", id="loading in silence"),
        pytest.param(lambda now: now == 1 and heartbeat(Progress(5, True, 0)), "busy", id="holding the GIL"),
    ],
)
def test_slow_is_not_hung(pulse_at, seen):
    assert first_trouble(pulse_at, seen) is None


def test_a_turn_that_stands_still_is_hung_with_or_without_pulses():
    hung = (62, "hung: it has made no progress for 60 s")
    assert first_trouble(lambda now: heartbeat(Progress(5, True, 0))) == hung
    assert first_trouble(lambda now: now == 1 and heartbeat(Progress(5, True, 0))) == hung


def test_a_start_and_a_load_that_stand_still_have_bounds(monkeypatch):
    assert first_trouble(lambda now: None) == (61, "was not started by Ray within 60 s")
    monkeypatch.setattr(actor_group, "STILL_LOADING_SECONDS", 100)
    assert first_trouble(lambda now: heartbeat(None)) == (102, "hung: it has made no progress for 100 s")
    assert first_trouble(lambda now: heartbeat(None, now / 1000)) is None
    assert first_trouble(lambda now: heartbeat(None)._replace(result="loaded")) is None


def test_a_stopped_process_is_found_soon_even_while_loading():
    assert first_trouble(lambda now: now == 1 and heartbeat(None), "stopped") == (
        5,
        "hung: its process is stopped",
    )


def test_a_process_is_seen_as_it_is_and_never_taken_for_another():
    source = "input(); exec('while True: pass')"
    with subprocess.Popen([sys.executable, "-S", "-c", source], stdin=subprocess.PIPE, bufsize=0) as child:
        process = procfs.Process.of(child.pid)
        try:
            wait_for(lambda: procfs.activity(process) == "asleep", "it to sleep")
            child.stdin.write(b"\n")
            wait_for(lambda: procfs.activity(process) == "busy", "it to spin")
            psutil.Process(child.pid).suspend()
            wait_for(lambda: procfs.activity(process) == "stopped", "it to stop")
            procfs.end([process._replace(started=process.started - 1)])
            assert child.poll() is None
        finally:
            procfs.end([process])
        assert child.poll() == -9


def failure_after(plan, monkeypatch, restarts):
    """Every epoch breaks at once. Returns the last error, and how many starts were tried."""
    starts = []

    def epoch(*_):
        starts.append(listener := RingListener())
        if len(starts) > 1 and not restarts:
            raise WorkerFailure("stage 1 died")
        sender = RingSender(listener.address, plan.links[0])
        return SimpleNamespace(
            plan=plan, first_stage=sender, last_stage=listener.accept(), experts=None, free_expert_cache=list
        )

    monkeypatch.setattr(recovery, "LinkedWorkers", epoch)

    def watch(seconds):
        raise WorkerFailure("stage 0 died")

    supervision = SimpleNamespace(watch=watch, dismiss=lambda failure: failure)
    reaper = recovery.Recovery(supervision, Replanner(supervision, plan), Network(), epoch(), print)
    reaper.run()
    return str(reaper.coordinator.failure), len(starts)


def test_restarts_that_fail_are_bounded(plan_for, monkeypatch):
    assert failure_after(plan_for(2), monkeypatch, restarts=False) == (
        "stage 0 died, and the pipeline could not be restarted: at the last of 3 attempts, stage 1 died",
        4,
    )


def test_workers_that_keep_dying_by_themselves_are_given_up(plan_for, monkeypatch):
    failure, starts = failure_after(plan_for(2), monkeypatch, restarts=True)
    assert failure.startswith("stage 0 died") and failure.endswith("5 times in a row while idle")
    assert starts == 5


@pytest.mark.parametrize(
    "address", ["", "head", "ray://head:10001", "http://head:8265", "head:70000", ":6379"]
)
def test_an_address_that_is_no_clusters_is_refused(address):
    with pytest.raises(InputError, match="--address"):
        cluster_address(Settings(address=address))


def test_other_nodes_get_a_hub_name_as_it_is_and_a_path_in_full(tmp_path, monkeypatch):
    (tmp_path / "org" / "here").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    names = [_name_for_other_nodes(name) for name in ("org/repo:Q4_0", "~/a.gguf", "org/here", None)]
    assert names == ["org/repo:Q4_0", "~/a.gguf", str(tmp_path / "org/here"), DEFAULT_MODEL]


def test_only_a_job_uses_a_cluster_unasked(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    assert cluster_address(Settings()) is None
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert cluster_address(Settings()) == "head:6379"
    assert cluster_address(Settings(runtime="local")) is None


def test_last_words_come_before_a_failure_and_an_error_without_words_is_named(monkeypatch):
    def fail():
        print("a warning", file=sys.stderr)
        raise MemoryError

    monkeypatch.setattr(sys, "stderr", sys.stderr)  # a Duty takes it over
    loading, printed = Runner(fail), ""
    with pytest.raises(MemoryError):
        for _ in range(1000):
            printed += loading.heartbeat().printed
    assert printed == "a warning\n"

    serving = Runner(lambda: Role("loaded", fail))
    wait_for(lambda: serving.heartbeat().result, "the load")
    serving.serve()
    assert wait_for(lambda: serving.heartbeat().ended, "a reason") == "MemoryError"
