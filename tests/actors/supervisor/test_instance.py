"""The private Ray instance keeps to itself, and a program's own instance is borrowed."""

import ipaddress
import json
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil

import pipe
from actors.caller.runtime import run_on_ray
from actors.caller.supervisor_client import ray_environment
from pipe.protocol.request import Request
from pipe.settings.sampling import SamplingParams

REQUEST = Request(prompt=[1, 2, 3], max_tokens=3, sampling=SamplingParams(temperature=0))

# Notes how each stage sees the world, and notes and stops any Python call to another host.
OBSERVER = """
import json, os, sys

def note(kind, value):
    with open(os.environ["NOTES"], "a") as notes:
        print(json.dumps([kind, value]), file=notes)

def audit(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".gguf"):
        names = ("PIPE_CPU_ISA", "CUDA_VISIBLE_DEVICES")
        note("stage", [sys.modules["pipe"].__file__, *map(os.environ.get, names)])
    elif event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1]
        if event != "socket.getaddrinfo":
            host = host[0] if isinstance(host, tuple) else None
        if host not in (None, "127.0.0.1", "::1", "localhost"):
            note("outside", host)
            raise OSError("loopback only")

sys.addaudithook(audit)
"""

WITHOUT_TOKEN = """
import sys, ray._raylet
try:
    ray._raylet.GcsClient(address=sys.argv[1]).internal_kv_get(b"key", None, timeout=30)
except Exception as error:
    print(type(error).__name__)
"""

BORROWER = """
import os, pickle, sys, ray
from actors.supervisor.private_ray import start_ray
from actors.caller.runtime import run_on_ray

plan, request = pickle.load(sys.stdin.buffer)
start_ray(1, lambda server: None)  # ray.init(), less the services that call other hosts
with run_on_ray(plan) as coordinator:
    print(len(list(coordinator.generate(request))))
    print(*sorted(actor["State"] for actor in ray._private.state.actors().values()))
print(*sorted(actor["State"] for actor in ray._private.state.actors().values()))
print(ray.get(ray.put("still up")) if ray.is_initialized() else "shut down")
"""


def generate(coordinator):
    return [token.id for token in coordinator.generate(REQUEST)]


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def enter_folder_of_decoys(folder, monkeypatch):
    for package in ("pipe", "actors"):
        (folder / package).mkdir(parents=True)
        (folder / package / "__init__.py").write_text("raise ImportError('a decoy')")
    monkeypatch.chdir(folder)


def test_the_instance_keeps_to_itself(plan_for, tree, in_every_python, tmp_path, monkeypatch, capfd):
    plan = plan_for(2)
    in_every_python(OBSERVER)
    enter_folder_of_decoys(tmp_path / "work", monkeypatch)
    (home := tmp_path / "home").mkdir()
    settings = {
        "NOTES": tmp_path / "notes",
        "HOME": home,
        "PIPE_CACHE": tmp_path / "cache",
        "no_proxy": "*",  # a proxy on this machine would hide a call's real target
        "PIPE_CPU_ISA": "portable",
        "CUDA_VISIBLE_DEVICES": "1,0",
        "RAY_ADDRESS": "127.0.0.1:1",
        "RAY_AUTH_MODE": "disabled",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))

    def own_state():
        return dict(os.environ), [signal.getsignal(number) for number in signal.valid_signals()]

    before = own_state()
    with run_on_ray(plan) as coordinator:
        assert len(generate(coordinator)) == 3
        assert own_state() == before
        listening = {
            process: [link.laddr for link in process.net_connections("inet") if not link.raddr]
            for process in tree.living()
        }
        hosts = [address.ip for addresses in listening.values() for address in addresses]
        assert hosts and all(map(is_loopback, hosts))
        assert [actor.nice() for actor in tree.named("ray::StageActor")] == [psutil.Process().nice()] * 2
        assert not tree.named("ray::IDLE") and not tree.named("ray::DashboardAgent")
        assert not tree.shared_memory_files()

        [gcs] = tree.named("gcs_server")
        stranger = subprocess.run(
            [sys.executable, "-c", WITHOUT_TOKEN, f"127.0.0.1:{listening[gcs][0].port}"],
            env=ray_environment(),  # with a token of its own
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert "AuthenticationError" in stranger.stdout

    notes = [json.loads(line) for line in (tmp_path / "notes").read_text().splitlines()]
    assert notes and all(note == ["stage", [pipe.__file__, "portable", ""]] for note in notes)
    assert not list(home.iterdir())
    printed = capfd.readouterr()
    assert not printed.out
    assert all(line.startswith("loading stage") for line in printed.err.splitlines())


def test_two_pipelines_at_once_outlive_their_threads_and_each_other(plan_for, tree):
    with ExitStack() as first, ExitStack() as second:
        with ThreadPoolExecutor(2) as threads:
            one, other = threads.map(
                lambda stack: stack.enter_context(run_on_ray(plan_for(1))), (first, second)
            )
        expected = generate(one)
        first.close()
        assert generate(other) == expected


def test_a_programs_own_instance_is_used_and_left_running(plan_for, tree, tmp_path, monkeypatch):
    plan = plan_for(1)
    packages = str(Path(pipe.__file__).parents[1])
    enter_folder_of_decoys(tmp_path / "work", monkeypatch)
    done = subprocess.run(
        [sys.executable, "-P", "-c", BORROWER],
        input=pickle.dumps((plan, REQUEST)),
        env=ray_environment() | {"PYTHONPATH": packages},
        capture_output=True,
        timeout=180,
    )
    assert done.stdout.decode().splitlines() == ["3", "ALIVE", "DEAD", "still up"], done.stderr
