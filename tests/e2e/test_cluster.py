"""Two real Ray nodes in namespaces, `alpha` and `beta`, and the real `ray job`. beta's GPUs are emulated.

The tests share the cluster, and the last one unplugs beta.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from bench.support.namespaces import GCS_ADDRESS
from pipe.formats.cache import CONVERT_VERSION
from pipe.formats.locate import open_model
from pipe.settings.sampling import SamplingParams
from tests.support.clusters import job, new_cluster
from tests.support.emulator.build import cache_folder
from tests.support.emulator.machine import EmulatedGpu, emulated_gpus, read_log, uuid_of
from tests.support.models.random_weights import random_moe
from tests.support.models.tiny import write_tiny
from tests.support.pipelines import PROMPT, answer, start
from tests.support.process_tree import DEADLINE_SECONDS, wait_for
from tests.support.wheel import ROOT, zip_wheel

SMALL = ("-t", "1", "-c", "256")
STORY = ("--raw", "-p", "Once upon a time", "--ignore-eos", "--temp", "0")

# With this variable set, the installed pipe cannot be imported.
UNINSTALLED = f"""
if os.environ.get("PIPE_IS_NOT_INSTALLED"):
    sys.meta_path[:] = [each for each in sys.meta_path if "ScikitBuild" not in type(each).__name__]
    sys.path[:] = [entry for entry in sys.path if entry != {str(ROOT)!r}]
"""

# For each case, prints all log-probabilities of an answer, or why there is none.
PROGRAM = """
import json, os, sys, ray
from launch.frontend.planning import plan_model
from launch.frontend.startup import run_plan
from pipe.settings.sampling import SamplingParams
from pipe.errors import InputError
from pipe.settings import Settings
from tests.support.pipelines import PROMPT, answer

def attempt(model, settings, rival=None):
    try:
        plan = plan_model(model, Settings(address=sys.argv[1], **settings))[1]
        if rival:  # takes these resources between planning and starting
            ray.util.placement_group([rival]).wait(100)
        with run_plan(plan) as coordinator:
            greedy = SamplingParams(temperature=0)
            return answer(coordinator, prompt=PROMPT, max_tokens=6, sampling=greedy, logprobs=128)
    except InputError as error:
        return str(error)

ray.init(sys.argv[1], logging_level="ERROR")
if "ONLY_PUBLIC_API" in os.environ:
    del ray._private.state.available_resources_per_node
print(json.dumps([attempt(*case) for case in json.loads(sys.argv[2])]))
"""

HELD = """
import ray, ray.util
ray.init(logging_level="ERROR")
print(sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()))
"""

ASK = """
import json, sys, urllib.request
body = json.dumps({"prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True}).encode()
request = urllib.request.Request(sys.argv[1] + "/v1/completions", body, {"Content-Type": "application/json"})
print(json.load(urllib.request.urlopen(request))["usage"]["completion_tokens"])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def cluster(folder):
    gpus = emulated_gpus(*[EmulatedGpu(is_checked=False)] * 2, log=folder / "gpus.log")
    del gpus["PYTHONPATH"]
    settings = {"PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "RAY_ADDRESS": GCS_ADDRESS}
    settings |= {"HF_HUB_OFFLINE": "1", "PIPE_CACHE": "/mnt/cache"}
    with new_cluster(folder, settings, UNINSTALLED) as cluster:
        cluster.add("alpha")
        cluster.add("beta", gpus=2, **gpus).shell('ln -s "$1" /mnt/pipe-emulator-0', cache_folder())
        yield cluster


@pytest.fixture(scope="module")
def smol():
    return open_model("HuggingFaceTB/SmolLM2-135M-Instruct").path


@pytest.fixture(scope="module")
def tiny(folder):
    return write_tiny(folder)


@pytest.fixture(scope="module")
def moe(folder):
    return random_moe(folder / "moe.gguf", vocab=128)


def attempts(cluster, *cases, **environment):
    done = cluster.head.run(
        sys.executable, "-c", PROGRAM, GCS_ADDRESS, json.dumps(cases, default=str), **environment
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def actors(cluster):
    kinds = ("Stage", "Pool", "Cache", "Survey")
    return [each for node in cluster.nodes for kind in kinds for each in node.processes(f"ray::{kind}Actor")]


def connections(node):
    """Both addresses of each of its stages' sockets."""
    lines = node.run("ss", "-Htnp").stdout.splitlines()
    return {tuple(line.split()[3:5]) for line in lines if "ray::Stage" in line}


def assert_nothing_is_left(cluster):
    wait_for(lambda: not actors(cluster), "the actors to end")
    wait_for(
        lambda: not cluster.head.processes(f"{sys.executable} -P -m actors.supervisor.reaper"),
        "the driver to end",
    )
    wait_for(lambda: cluster.head.run(sys.executable, "-c", HELD).stdout == "0\n", "the reservations to end")
    assert "pipe-ray" not in cluster.head.run("ls", "/mnt").stdout


def test_two_hosts_give_every_log_probability_of_one(cluster, moe):
    """Each finds the hub name in a cache of its own."""
    for node in cluster.nodes:
        node.shell('install -D "$1" "$2"', moe.path, f"/mnt/cache/hub/org/moe/Q8_0-v{CONVERT_VERSION}.gguf")
    with start(moe, 1, micro_batch=16) as alone:
        expected = answer(
            alone, prompt=PROMPT, max_tokens=6, sampling=SamplingParams(temperature=0), logprobs=128
        )
    assert len(expected[0][2]) == moe.tensors["token_embd.weight"].shape[0]
    settings = {"devices": "beta/cpu,10.77.0.1/cpu", "threads": 1, "micro_batch": 16, "experts": "pool"}
    assert attempts(cluster, ("org/moe", settings)) == json.loads(json.dumps([expected]))


def test_what_the_cluster_cannot_meet_is_named_with_the_node(cluster, moe, folder):
    for name in ("lonely.gguf", "twin.gguf"):
        cluster.head.shell(f'cp "$1" /mnt/{name}', moe.path)
    with shutil.copy(moe.path, folder / "tuned.gguf").open("r+b") as tuned:
        tuned.seek(moe.tensors["blk.1.attn_q.weight"].offset)
        tuned.write(bytes(16))
    cluster.nodes[1].shell('cp "$1" /mnt/twin.gguf', folder / "tuned.gguf")
    both = {"devices": "alpha/cpu,beta/cpu"}
    unknown, missing, differing, no_gpu, too_late = attempts(
        cluster,
        (moe.path, {"devices": "gamma/cpu"}),
        ("/mnt/lonely.gguf", both),
        ("/mnt/twin.gguf", both),
        (moe.path, {"devices": "alpha/cuda:0"}),
        (moe.path, {"devices": "alpha/cpu,beta/cuda:0"}, {"GPU": 2}),
    )
    assert "'gamma'" in unknown and "alpha (10.77.0.1)" in unknown and "beta (10.77.0.2)" in unknown
    assert missing == "node beta (10.77.0.2): /mnt/lonely.gguf: no such file or folder"
    assert differing.startswith("node beta (10.77.0.2): its copy of /mnt/twin.gguf differs")
    assert "--devices alpha/cuda:0" in no_gpu and re.search(r"beta .* 2 of 2 GPUs", no_gpu)
    assert "beta/cuda:0 is not there" in too_late and re.search(r"beta .* 0 of 2 GPUs", too_late)
    assert_nothing_is_left(cluster)


def test_a_wheel_in_the_runtime_environment_runs_a_sweep_on_nodes_without_pipe(cluster, tiny, folder):
    wheel = zip_wheel(folder)
    where = ["--devices", "alpha/cpu,beta/cpu", *SMALL]
    command = ["-m", "launch", "bench", tiny, *where, "-p", "8", "-n", "0", "-r", "1"]
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "unpacked")
    only_here = cluster.head.run(
        "env",
        f"--chdir={folder / 'unpacked'}",
        sys.executable,
        *command,
        "--address",
        GCS_ADDRESS,
        PIPE_IS_NOT_INSTALLED="1",
    )
    assert only_here.returncode == 2
    assert re.search(r"node beta \(10.77.0.2\): it has pipe .*, but this program is pipe", only_here.stderr)

    shipped = json.dumps({"py_modules": [str(wheel)], "env_vars": {"PIPE_IS_NOT_INSTALLED": "1"}})
    log = job(cluster, "submit", "--runtime-env-json", shipped, "--", "env", "--chdir=/", "python", *command)
    assert re.search(r"stage 1 \(.*beta", log)
    assert re.findall(r"^prefill +8 +1 +(\d) ", log, re.MULTILINE) == [
        "1",
        "2",
    ]  # a row for each count of stages


def test_two_jobs_share_no_gpu_and_a_stopped_one_leaves_nothing(cluster, tiny, moe, folder):
    serve = ["pipe", "launch", tiny, "--devices", "beta/cuda:1,alpha/cpu", *SMALL]
    job(cluster, "submit", "--submission-id", "server", "--no-wait", "--", *serve)

    def url():
        logs = folder.glob("ray/1/ray/session_2*/logs/job-driver-server.log")
        log = "".join(path.read_text() for path in logs)
        assert "error" not in log, log
        return re.search(r"listening on (http://[\d.:]+).*--api-key", log, re.DOTALL)

    try:
        address = wait_for(url, "the server", seconds=600)  # the emulator may have to compile
        assert "stage 0 (beta/cuda:1, layers 0-0)" in job(cluster, "logs", "server")
        assert cluster.head.run(sys.executable, "-c", ASK, address[1]).stdout == "2\n"
        launches = [each for each in read_log(folder / "gpus.log") if each["event"] == "launch"]
        assert {(each["uuid"], each["visible"]) for each in launches} == {(uuid_of(1), uuid_of(1))}

        other_gpu = {"devices": "beta/cuda:0", "experts": "pool", "micro_batch": 16, "context": 256}
        taken, beside = attempts(
            cluster, (tiny, {"devices": "beta/cuda:1"}), (moe.path, other_gpu), ONLY_PUBLIC_API="1"
        )
        assert "--devices beta/cuda:1" in taken and "1 of 2 GPUs (cuda:0" in taken
        assert len(beside) == 6
    finally:
        job(cluster, "stop", "server")
    assert_nothing_is_left(cluster)


def test_a_stream_outlasts_a_cut_link_and_then_its_node(cluster, smol, tmp_path):
    alpha, beta = cluster.nodes
    command = [sys.executable, "-m", "launch", "run", smol, *SMALL, *STORY, "-n", "200"]
    expected = subprocess.run([*command, "--devices", "cpu"], capture_output=True, check=True).stdout
    spread = alpha.command([*command, "--devices", "alpha/cpu,beta/cpu", "--address", GCS_ADDRESS])
    log = tmp_path / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen(spread, env=alpha.environment, stdout=subprocess.PIPE, stderr=errors) as run,
    ):
        text = os.read(run.stdout.fileno(), 1)
        (here, _), *_ = connections(beta) & {(peer, own) for own, peer in connections(alpha)}
        beta.shell(f"ip rule add ipproto tcp sport {here.partition(':')[2]} blackhole")  # Ray notices nothing
        wait_for(lambda: "the pipeline is back" in log.read_text() or run.poll() is not None, "new links")
        beta.unplug()
        text += run.communicate(timeout=DEADLINE_SECONDS)[0]
    assert (run.returncode, text) == (0, expected), log.read_text()
    assert "lost a link; restarting" in log.read_text()
    assert "node beta (10.77.0.2) is gone; restarting" in log.read_text()
    assert re.search(r"stage 0 \(.*layers 0-29\)", log.read_text())
