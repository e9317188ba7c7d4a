"""The paging flags, on a small MoE with random weights and SmolLM2's vocabulary."""

import json

import gguf
import numpy as np
import pytest

from pipe.formats.gguf.reader import open_gguf
from tests.support.models.random_weights import random_moe, random_tensor


@pytest.fixture(scope="module")
def model(smol, tmp_path_factory):
    metadata = open_gguf(smol).metadata
    vocabulary = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    path = tmp_path_factory.mktemp("moe") / "random.gguf"
    return random_moe(path, vocab=len(metadata["tokenizer.ggml.tokens"]), other_keys=vocabulary).path


def run(pipe, model, *flags):
    outcome = pipe("run", model, "-p", "Hello there", "-n", 12, "--seed", 1, "--json", *flags)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out), outcome.err


def test_a_paged_run_gives_the_same_answer_and_reports(pipe, model):
    resident, _ = run(pipe, model)
    paged, log = run(
        pipe, model, "--expert-cache", "300 KiB", "--ram", "1g", "--no-direct-io", "--check-tensors"
    )
    assert "experts" not in resident
    assert (paged["tokens"], paged["logprobs"]) == (resident["tokens"], resident["logprobs"])
    assert paged["experts"]["bytes_read"] > 40_000 * paged["experts"]["misses"] > 0
    for part in ("of 1.00 GiB: weights", "% of the experts", "% hits", "s stalled", "peak memory", "in swap"):
        assert part in log


def test_a_saved_profile_turns_misses_into_hits_and_keeps_counting(pipe, model, tmp_path):
    def total():
        return sum(map(sum, json.loads((tmp_path / "p.json").read_text())["uses"].values()))

    saving = "--save-profile", tmp_path / "p.json", "--speculation", "off"  # wrong drafts would count too
    cold, _ = run(pipe, model, *saving)
    first = total()
    warm, _ = run(pipe, model, "--profile", tmp_path / "p.json", *saving)
    assert first == 4 * 2 * (len(cold["prompt_tokens"]) + 11)
    assert (warm["experts"]["misses"], total()) == (0, 2 * first)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ram", "50MiB"], "The smallest budget that works is --ram"),
        (["--ram", "1"], "--ram: '1' is not a size"),
        (["--expert-cache", "1KiB"], "The smallest that works is --expert-cache"),
        (["--profile", "absent.json"], "absent.json: no such file"),
        (["--prefetch", "always"], "--prefetch must be one of"),
    ],
)
def test_bad_flags(pipe, model, flags, cause):
    outcome = pipe("run", model, "-p", "Hi", *flags)
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err


def test_a_dense_model_has_nothing_to_page(pipe, smol):
    for words in (("run", smol, "-p", "Hi", "--experts", "ssd"), ("selftest", smol)):
        outcome = pipe(*words)
        assert outcome.status == 2
        assert "no routed experts" in outcome.err


def test_selftest_passes_good_experts_and_fails_a_damaged_one(pipe, tmp_path):
    data, _ = random_tensor(np.random.default_rng(0), "F16", (6, 96, 256))
    data[4, 0, 0] = np.nan
    damaged = {"blk.2.ffn_up_exps.weight": (data, gguf.GGMLQuantizationType.F16)}
    path = random_moe(tmp_path / "damaged.gguf", tensors=damaged).path
    good = json.loads(pipe("selftest", path, "--json").out)
    assert [(check["expert"], check["passed"]) for check in good["checks"]] == [(0, True), (5, True)] * 2
    bad = pipe("selftest", path, "--layer", 2, "--expert", 4)
    assert (bad.status, "FAILED" in bad.out) == (1, True)
    assert [pipe("selftest", path, flag, 6).status for flag in ("--layer", "--expert")] == [2, 2]
