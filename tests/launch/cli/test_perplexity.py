"""`pipe perplexity`, against transformers on SmolLM2."""

import json
import struct
from pathlib import Path

import pytest
import torch
import transformers

from launch.benchmark.perplexity import chunks_of
from tests.support.models.random_weights import BYTE_TOKENIZER, random_moe

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[3] / "docs/architecture.md"
FLAGS = ("-f", TEXT, "-c", 48, "--chunks", 2, "--json")


def figures(pipe, *words):
    outcome = pipe("perplexity", *words, *FLAGS)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_a_bos_replaces_the_first_token_of_each_whole_chunk():
    assert chunks_of(range(7), 3, None) == [[0, 1, 2], [3, 4, 5]]
    assert chunks_of(range(6), 3, 9) == [[9, 1, 2], [9, 4, 5]]


def test_perplexity_and_divergence_agree_with_transformers(pipe, smol, tmp_path):
    """The model is the reference with another RoPE base, which transformers can compute too."""
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(NAME).encode(TEXT.read_text()[:2000])[:96]
    ).view(2, 48)

    def logprobs(base):
        rope = {"rope_theta": base, "rope_type": "default"}
        model = transformers.AutoModelForCausalLM.from_pretrained(
            NAME, dtype=torch.float32, rope_parameters=rope
        )
        with torch.no_grad():
            return model(tokens).logits[:, 24:-1].log_softmax(-1)

    theirs, own = logprobs(100_000.0), logprobs(1000.0)
    content, key = smol.read_bytes(), b"llama.rope.freq_base" + (6).to_bytes(4, "little")
    (other := tmp_path / "other.gguf").write_bytes(
        content.replace(key + struct.pack("<f", 1e5), key + struct.pack("<f", 1e3))
    )
    found = figures(pipe, other, "--reference", smol, "--devices", "cpu,cpu", "--runtime", "local", "-ub", 16)
    for name, expected in (("perplexity", own), ("reference_perplexity", theirs)):
        assert found[name] == pytest.approx(
            expected.gather(-1, tokens[:, 25:, None]).mean().neg().exp().item(), rel=0.05
        )
    assert found["kl_divergence"] == pytest.approx(
        (theirs.exp() * (theirs - own)).sum(-1).mean().item(), rel=0.05
    )
    assert found["same_top_token"] == pytest.approx(
        (theirs.argmax(-1) == own.argmax(-1)).float().mean().item(), abs=0.1
    )
    assert (found["tokens"], found["chunks"]) == (46, 2)


def test_every_placement_gives_the_same_and_a_model_does_not_diverge_from_itself(pipe, tiny):
    alone = figures(pipe, tiny)["perplexity"]
    for placement in (("--experts", "pool", "--runtime", "local"), ("--expert-cache", "400KiB")):
        found = figures(pipe, tiny, "--reference", tiny, *placement)
        assert (found["perplexity"], found["kl_divergence"], found["same_top_token"]) == (alone, 0, 1)


@pytest.fixture
def tiny(tmp_path):
    random_moe(path := tmp_path / "m.gguf", vocab=259, other_keys=BYTE_TOKENIZER)
    return path


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-c", "32k"], "a chunk takes 32768; lower -c"),
        (["-c", 0], "at least 4"),
        (["--chunks", 0], "--chunks must be at least 1"),
        (["--reference", NAME], "another vocabulary"),
    ],
)
def test_bad_input(pipe, tiny, flags, cause):
    outcome = pipe("perplexity", tiny, "-f", TEXT, *flags)
    assert outcome.status == 2 and cause in outcome.err
