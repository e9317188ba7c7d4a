"""`pipe launch` on one machine outlasts what passes, and ends with the cause where nothing can help."""

import os
import random
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from bench.support.serving.faults import Faults
from bench.support.serving.load import Load
from bench.support.serving.server import Server
from pipe.formats.gguf.reader import open_gguf
from tests.support.clusters import require_namespaces
from tests.support.models.tiny import write_tiny
from tests.support.process_tree import DEADLINE_SECONDS, wait_for

SMALL = ("-t", "1", "-c", "256", "--no-cache-prompt")
ON_RAY = (*SMALL, "--runtime", "ray")
REQUEST = {"prompt": "Once upon a time there was", "max_tokens": 4}


@pytest.fixture
def model(tmp_path):
    return write_tiny(tmp_path, experts=16, used=4, expert_hidden=256)


@pytest.fixture
def serve(model, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()

    def start(*flags, before=()):
        environment = os.environ | {"TMPDIR": str(temporary), "PIPE_CACHE": str(tmp_path / "cache")}
        return closing(Server([model, *flags], tmp_path / "log", None, environment, before))

    yield start
    assert not list(temporary.iterdir())


def overwrite(model, name, value):
    tensor = open_gguf(model).tensors[name]
    content = np.memmap(model, mode="r+")
    content[tensor.offset :][: tensor.nbytes] = value
    content.flush()


def test_streams_outlast_the_loss_of_ray_and_a_flood_of_connections(serve, model):
    with serve(*ON_RAY, before=["prlimit", "--nofile=128"]) as server:
        faults = Faults(server, model, [], random.Random(0))
        with closing(Load(server, ["Once", "Twice"], 200, pause=0.05)) as load:
            faults.touch_the_model()
            faults.kill("raylet/raylet")
            faults.replace_the_model()
            faults.kill("gcs_server")
            faults.remove_rays_folder()
            faults.send_garbage()
            faults.hold_connections()
            load.await_progress()
        assert load.exact and not load.wrong
        assert (
            "Ray's raylet died; restarting" in server.log
            and "Ray's gcs_server died; restarting" in server.log
        )
        assert server.log.count("\n") < 40 and "Traceback" not in server.log

        overwrite(model, "blk.1.attn_q.weight", 0)
        faults.processes("ray::StageActor")[0].kill()
        assert server.child.wait(DEADLINE_SECONDS) == 1
        assert server.log.endswith("tiny.gguf was changed while in use; restart pipe\n")


def test_a_full_disk_is_named(serve, tmp_path):
    require_namespaces()
    small_disk = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=200m x "$TMPDIR" && exec "$@"',
        "sh",
    ]
    with serve(*ON_RAY, before=small_disk) as server:
        filler = f"/proc/{server.child.pid}/root{tmp_path}/tmp/filler"
        subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=1M"], capture_output=True)
        Faults(server, None, [], None).processes("raylet/raylet")[0].kill()
        assert server.child.wait(DEADLINE_SECONDS) == 1
        assert f"the disk of {tmp_path}/tmp is full" in server.log.splitlines()[-1]


def test_while_paged_experts_have_changed_health_says_so_and_then_the_server_ends(serve, model):
    with serve(*SMALL, "--experts", "ssd", "--expert-cache", "300KiB") as server:
        expected, content = list(server.stream("Once", 8)), model.read_bytes()
        for puts_it_back in (True, False):
            overwrite(model, "blk.0.ffn_up_exps.weight", 1)
            status, text = server.ask("/v1/completions", REQUEST)
            assert status == 500 and "was changed while in use" in text
            status, text = server.ask("/health")
            assert status == 503 and "requests are failing: " in text
            if puts_it_back:
                model.write_bytes(content)
                wait_for(lambda: server.ask("/health")[0] == 200, "health")
                assert list(server.stream("Once", 8)) == expected
        assert server.child.wait(DEADLINE_SECONDS) == 1
        assert "error: requests keep failing: " in server.log.splitlines()[-1]


def test_a_model_that_gives_no_numbers_is_not_healthy(serve, model):
    overwrite(model, "output_norm.weight", 0xFF)
    with serve(*SMALL) as server:
        assert server.ask("/v1/completions", REQUEST)[0] == 500
        wait_for(lambda: "not numbers" in server.ask("/health")[1], "bad health")


def test_without_stdout_sigterm_still_ends_it_well(serve):
    with serve(*SMALL, before=["sh", "-c", 'exec "$@" >&-', "sh"]) as server:
        pass
    assert server.child.returncode == 0


@pytest.mark.parametrize(("command", "limit"), [("launch", 16), ("run", 32)])
def test_too_few_descriptors_are_refused_at_once(model, command, limit):
    flags = ("--port", "0") if command == "launch" else ("-p", "Hi", "--runtime", "ray")
    words = ["prlimit", f"--nofile={limit}", sys.executable, "-m", "launch", command, model, *flags]
    done = subprocess.run(words, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert done.returncode == 2 and f"`ulimit -n` allows {limit}; raise it" in done.stderr
