"""pipe runs on the oldest Ray that it accepts, and starts safely or not at all on an unknown one."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from bench.support.namespaces import GCS_ADDRESS
from tests.support.clusters import job, new_cluster, oldest_ray
from tests.support.emulator.build import cache_folder
from tests.support.emulator.machine import EmulatedGpu, emulated_gpus, read_log, uuid_of
from tests.support.models.tiny import write_tiny
from tests.support.wheel import ROOT, zip_wheel

STORY = ("--raw", "-p", "Once", "--ignore-eos", "--temp", "0", "-n", "8", "-t", "1", "-c", "256")

# Makes the installed Ray another one, in the supervisor's process.
ANOTHER_RAY = """
import sys
if "actors.supervisor.reaper" in sys.orig_argv:
    import os
    def change():
        import ray
        from ray._private import services
        ray.__version__ = "3.0.0"
        {}
    os.register_at_fork(after_in_child=change)
"""
BEFORE_INIT = "init = ray.init; ray.init = lambda **options: ({}, init(**options))"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"))


def run(tiny, devices, *packages):
    command = [sys.executable, "-m", "launch", "run", tiny, *STORY, "--devices", devices]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages))}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)


def test_installing_pipe_leaves_any_ray_in_place():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [each for each in dependencies if each.startswith("ray")] == ["ray[default]"]


def test_a_private_instance_of_the_oldest_gives_the_same_text(tiny):
    done = run(tiny, "cpu,cpu", oldest_ray())
    assert (done.returncode, done.stdout) == (0, run(tiny, "cpu").stdout), done.stderr


def test_a_job_on_the_oldest_keeps_that_ray_and_gets_the_gpu_that_it_names(tiny, tmp_path):
    """beta's GPUs are emulated, and its `ray start` sees only the last two of three."""
    gpus = emulated_gpus(*[EmulatedGpu(is_checked=False)] * 3, log=tmp_path / "gpus.log")
    del gpus["PYTHONPATH"]
    settings = {"PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "RAY_ADDRESS": GCS_ADDRESS}
    with new_cluster(tmp_path, settings, packages=[oldest_ray()]) as cluster:
        cluster.add("alpha")
        beta = cluster.add("beta", gpus=2, **gpus, CUDA_VISIBLE_DEVICES="1,2")
        beta.shell('ln -s "$1" /mnt/pipe-emulator-0', cache_folder())
        words = [
            "python",
            "-m",
            "launch",
            "run",
            tiny,
            "--devices",
            "alpha/cpu,beta/cuda:1",
            "--json",
            *STORY,
        ]
        shipped = json.dumps({"py_modules": [str(zip_wheel(tmp_path))]})
        command = ["env", "--chdir=/", "sh", "-c", "ray --version && " + " ".join(map(str, words))]
        log = job(cluster, "submit", "--runtime-env-json", shipped, "--", *command)
    assert "version 2.53.0" in log
    assert len(json.loads(re.search(r'^\{.*"tokens".*', log, re.MULTILINE)[0])["tokens"]) == 8
    launches = [each for each in read_log(tmp_path / "gpus.log") if each["event"] == "launch"]
    assert {each["uuid"] for each in launches} == {uuid_of(2)}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("ray.__version__ = '2.52.1'", "needs Ray 2.53 or later, and this is 2.52.1"),
        ("del services.start_raylet", "its private parts have moved"),
        ("ray.util.get_node_ip_address = lambda: '192.0.2.1'", "beyond loopback"),
        (BEFORE_INIT.format("services.start_ray_process(['false'], 'telemetry', False)"), "called telemetry"),
    ],
)
def test_a_ray_that_cannot_be_kept_private_is_refused_with_what_to_install(tiny, tmp_path, change, words):
    (tmp_path / "sitecustomize.py").write_text(ANOTHER_RAY.format(change))
    done = run(tiny, "cpu,cpu", tmp_path)
    assert done.returncode == 2 and words in done.stderr, done.stderr
    assert "pip install 'ray[default]==2.61.*'" in done.stderr


def test_a_later_ray_runs_but_reaches_no_other_host(tiny, tmp_path):
    """The call is only announced to Python's audit hooks, so none is made whatever happens."""
    call = f"""
        def call():
            try:
                sys.audit("socket.connect", None, ("192.0.2.1", 80))
            except PermissionError:
                open({str(tmp_path / "refused")!r}, "w").close()
        """
    (tmp_path / "sitecustomize.py").write_text(ANOTHER_RAY.format(call + BEFORE_INIT.format("call()")))
    done = run(tiny, "cpu,cpu", tmp_path)
    assert done.returncode == 0 and (tmp_path / "refused").exists(), done.stderr
