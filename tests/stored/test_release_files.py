"""These tests open files that release 07a3134 wrote. Never write them again: add newer ones beside them.

- tiny-moe.gguf is `pipe convert` of a Qwen3 MoE of random weights, with two layers of eight experts.
- plan.json is `pipe plan --save` for an emulated GPU that had room for only three of those experts.
- profile.json is `pipe run --save-profile` of the run below, which uses every expert.

The tokens and log-probabilities are those that the release gave.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import launch

HERE = Path(__file__).parent
MODEL, PLAN, PROFILE = HERE / "tiny-moe.gguf", HERE / "plan.json", HERE / "profile.json"
EXPERT_BYTES = 3 * 64 * 34  # three Q8_0 matrices of 64 blocks

PROMPT = "once upon a time there was a tiny model with random weights"
RUN = ("run", MODEL, "-p", PROMPT, "--raw", "-n", 8, "--temp", 0, "--ignore-eos", "--speculation", "off")
TOKENS = [281, 85, 266, 160, 284, 282, 87, 22]
CPU_LOGPROBS = [-1.2864, -0.2987, -1.2962, -0.2374, -1.2220, -1.7574, -0.8216, -0.8536]
GPU_LOGPROBS = [-1.2793, -0.3010, -1.2699, -0.2315, -1.2769, -1.7952, -0.7952, -0.8683]
ROUNDING = 0.1  # the two lists above differ by 0.055 through rounding alone


@pytest.fixture
def pipe(tmp_path):
    """Returns a function that runs a command, and gives its JSON and its log."""

    def run(*words, module="launch"):
        done = subprocess.run(
            [sys.executable, "-m", module, *map(str, words), "--json"],
            cwd=HERE.parents[1],
            env=os.environ | {"PIPE_CACHE": str(tmp_path / "cache")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    return run


def test_a_converted_model_keeps_its_version_and_its_answer(pipe):
    assert pipe("inspect", MODEL)[0]["metadata"]["pipe.convert.version"] == 1
    with launch.start(MODEL, devices="cpu", runtime="local", micro_batch=16) as pipeline:
        answer = pipeline.generate(PROMPT, max_tokens=8, temperature=0, ignore_eos=True)
        assert answer.tokens == TOKENS
        assert answer.logprobs == pytest.approx(CPU_LOGPROBS, abs=ROUNDING)


def test_a_saved_plan_shares_a_layer_between_the_gpu_and_the_pool(pipe):
    """This GPU could hold the whole model, so only the saved plan can put experts in the pool."""
    plan, _ = pipe("plan", MODEL, "--plan", PLAN, module="tests.support.emulator")
    assert [(stage["device"], stage["layers"]) for stage in plan["stages"]] == [("cuda:0", [0, 1])]
    assert (plan["experts"], plan["context"]) == (["pool", "mixed"], 128)

    answer, log = pipe(*RUN, "--plan", PLAN, module="tests.support.emulator")
    assert "layer 1: 3 on cuda:0" in log
    assert answer["experts"]["bytes_read"] == (16 - 3) * EXPERT_BYTES
    assert answer["tokens"] == TOKENS
    assert answer["logprobs"] == pytest.approx(GPU_LOGPROBS, abs=ROUNDING)


def test_a_profile_warms_the_cache_and_keeps_its_counts(pipe, tmp_path):
    paged = (*RUN, "--devices", "cpu", "--runtime", "local", "-ub", 16, "--experts", "ssd")
    cold, _ = pipe(*paged, "--prefetch", "off", "--save-profile", tmp_path / "cold.json")
    warm, _ = pipe(*paged, "--profile", PROFILE, "--save-profile", tmp_path / "warm.json")
    assert (cold["experts"]["misses"], warm["experts"]["misses"]) == (16, 0)
    assert warm["tokens"] == TOKENS

    stored, added, summed = (
        json.loads(path.read_text())["uses"]
        for path in (PROFILE, tmp_path / "cold.json", tmp_path / "warm.json")
    )
    assert summed == {
        layer: [sum(pair) for pair in zip(counts, added[layer], strict=True)]
        for layer, counts in stored.items()
    }
