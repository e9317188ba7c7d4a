"""`pipe launch` on emulated GPUs, with real Ray actors. The weights are random."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai
import pytest

from bench.support.models.random_files import write_shaped
from bench.support.models.shaped import TINY
from pipe.backends.cuda.device.discovery import survey_gpus
from pipe.formats.gguf.reader import open_gguf
from tests.support.emulator.machine import EmulatedGpu, emulated_gpus, read_log, uuid_of
from tests.support.gpu.stages import TOLERANCE, torch_logprobs
from tests.support.process_tree import DEADLINE_SECONDS, wait_for

ROOT = Path(__file__).parents[2]
PROMPT = [5, 70, 131, 9, 200]
# Only the small one refuses to pin, so the warning tells which stage has it.
LARGE = EmulatedGpu(4 << 30, uuid_of(10))
SMALL = EmulatedGpu(2 << 30, uuid_of(11), pin_limit=0)

# The client marks text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpus") / "random.gguf"
    write_shaped(path, TINY.shape())
    return path


def command(model, devices):
    return [sys.executable, "-m", "launch", "launch", model, "--devices", devices, "--port", "0", "-c", "64"]


@contextmanager
def serving(model, devices, environment, log):
    with log.open("w") as file:
        server = subprocess.Popen(command(model, devices), cwd=ROOT, env=environment, stderr=file)

    def address():
        assert server.poll() is None, log.read_text()
        return re.search(r"listening on (\S+)\n", log.read_text())

    try:
        with openai.OpenAI(base_url=f"{wait_for(address, 'the server')[1]}/v1", api_key="unused") as client:
            yield client
    finally:
        server.terminate()
        status = server.wait(DEADLINE_SECONDS)
    assert status == 0, log.read_text()


def test_each_stage_serves_from_the_gpu_that_was_named(model, tmp_path):
    devices, visible = "cuda:1,cuda:0", {"CUDA_VISIBLE_DEVICES": "2,3"}
    gpus = EmulatedGpu(), EmulatedGpu(), LARGE, SMALL
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= emulated_gpus(*gpus, log=tmp_path / "gpus") | visible
    environment["PIPE_CACHE"] = str(model.parent / "cache")
    with serving(model, devices, environment, tmp_path / "log") as client:
        reply = client.completions.create(model="", prompt=PROMPT, max_tokens=2, temperature=0, logprobs=1)
    expected = torch_logprobs(open_gguf(model), PROMPT)[-1].max()
    np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs[0], expected, atol=2 * TOLERANCE)
    assert reply.usage.completion_tokens == 2

    printed = (tmp_path / "log").read_text()
    assert "ray runtime" in printed and "CANNOT BE USED" not in printed
    assert re.findall(r"WARNING: (cuda:\d): the system refuses to pin", printed) == ["cuda:1"]
    launches = [
        entry
        for entry in read_log(tmp_path / "gpus")
        if entry["event"] == "launch" and entry["program"] not in ("survey.py", "at_load.py")
    ]
    assert sorted(entry["uuid"] for entry in launches) == [LARGE.uuid, SMALL.uuid]
    assert all(entry["visible"] == entry["uuid"] for entry in launches)
    assert len({entry["pid"] for entry in launches}) == 2


def test_without_a_gpu_it_exits_2_and_says_what_to_type(model):
    # A machine that has GPUs hides them.
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if survey_gpus().gpus else {}
    done = subprocess.run(
        command(model, "cuda:0,cuda:1"), cwd=ROOT, env=os.environ | hidden, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "cuda:0" in done.stderr and "--devices cpu" in done.stderr and "Traceback" not in done.stderr
