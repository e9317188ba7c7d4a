"""Small random `bailingmoe3` models against transformers' `bailing_hybrid`."""

from collections import Counter
from dataclasses import replace
from functools import cache

import gguf
import numpy as np
import pytest
import torch

from bench.support.logits import Evaluator, exact_backend
from bench.support.models.ling_shaped import all_tensors
from bench.support.models.random_blocks import random_blocks
from pipe.backends.cpu.backend import CpuBackend
from pipe.errors import InputError
from pipe.models.registry import load_model
from tests.support.models.bailing import SIZES, bailing_logits, random_bailing, write_bailing
from tests.support.models.random_weights import write_gguf

LAYERS = SIZES["num_hidden_layers"]
TOKENS, OTHER_TOKENS = np.random.default_rng(0).integers(0, SIZES["vocab_size"], (2, 71)).tolist()
CONTEXT = len(TOKENS)
CHUNKS = (CONTEXT, 7, 2, 1)  # 2 is shorter than the convolution's history
CLAMPS = {
    "expert_swiglu_limit_list": [0, 0.4, 0, 0.9, 0.2],
    "share_expert_swiglu_limit_list": [0, 0, 0.3, 0.5, 1.1],
}
CASES = {
    "every feature": {},
    "no query rank": {"q_lora_rank": None},
    "no groups": {"n_group": 1, "topk_group": 1},
    "no weight norm": {"norm_topk_prob": False},
    "prediction blocks": {"num_mtp_layers": 2},
    "clamps": CLAMPS,
    "clamps and a prediction block": CLAMPS | {"num_mtp_layers": 1},
    "odd heads, three taps": {"head_dim": 13, "short_conv_kernel_size": 3, "first_k_dense_replace": 0},
    "real head sizes": {
        "head_dim": 128,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "kda_lower_bound": -5.0,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    },
}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, torch's threads wait for each other far longer than these small steps take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """From a case's name to pipe's model and the logits of transformers."""

    @cache
    def build(case):
        theirs = random_bailing(**CASES[case])
        path = tmp_path_factory.mktemp("bailing") / "model.gguf"
        return load_model(write_bailing(path, theirs)), bailing_logits(theirs, TOKENS)

    return build


def assert_exact(model, expected, stages=1, chunk=CONTEXT):
    got = Evaluator(model, exact_backend, CONTEXT, stages).logits(TOKENS, chunk)
    np.testing.assert_allclose(got, expected, atol=2e-4)


def assert_near(got, expected):
    """The float16 cache can tip a close choice of experts, so a few rows may stray."""
    assert np.isfinite(got).all()
    assert np.quantile(np.abs(got - expected).max(1), 0.9) < 0.01


@pytest.mark.parametrize("case", CASES)
def test_float32_logits_match_transformers(build, case):
    assert_exact(*build(case))
    assert_exact(*build(case), stages=LAYERS, chunk=7)


@pytest.mark.parametrize("chunk", [2, 1])
def test_float32_logits_match_transformers_in_short_steps(build, chunk):
    assert_exact(*build("every feature"), stages=LAYERS, chunk=chunk)


@pytest.mark.parametrize("case", CASES)
def test_cpu_logits_match_transformers_wherever_the_model_is_cut(build, isa, case):
    model, expected = build(case)
    whole = Evaluator(model, CpuBackend, CONTEXT).logits(TOKENS, len(TOKENS))
    assert_near(whole, expected)
    for chunk in CHUNKS:
        cut = Evaluator(model, CpuBackend, CONTEXT, LAYERS).logits(TOKENS, chunk)
        np.testing.assert_array_equal(cut, whole)


@pytest.mark.parametrize("backend", [exact_backend, CpuBackend])
@pytest.mark.parametrize("chunk", [20, 1])
def test_a_text_leaves_nothing_behind_for_the_next(build, backend, chunk):
    model, _ = build("every feature")
    fresh, used = (Evaluator(model, backend, CONTEXT, 2) for _ in range(2))
    used.logits(OTHER_TOKENS, 30)
    np.testing.assert_array_equal(used.logits(TOKENS[:20], chunk), fresh.logits(TOKENS[:20], chunk))


def test_a_kda_layer_with_fused_queries_keys_and_values(build, tmp_path):
    model, expected = build("every feature")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model.checkpoint.path).tensors}
    tensors["blk.0.attn_qkv.weight"] = np.vstack([tensors.pop(f"blk.0.attn_{part}.weight") for part in "qkv"])
    f32 = gguf.GGMLQuantizationType.F32
    fused = write_gguf(tmp_path / "fused.gguf", {name: (data, f32) for name, data in tensors.items()})
    assert_exact(load_model(replace(fused, metadata=model.checkpoint.metadata)), expected)


def test_prediction_blocks_are_not_layers(build):
    assert build("prediction blocks")[0].layer_count == LAYERS


def test_the_clamps_of_these_tests_bite(build):
    assert np.abs(build("clamps")[1] - build("every feature")[1]).max(1).min() > 0.1


def test_the_shared_clamp_also_holds_in_dense_layers(tmp_path):
    """As in llama.cpp. transformers gives its dense layers no limit, so it is set here."""
    theirs = random_bailing(share_expert_swiglu_limit_list=[0.3, 0, 0, 0, 0])
    theirs.model.layers[0].mlp.limit = 0.3
    model = load_model(write_bailing(tmp_path / "model.gguf", theirs))
    expected = bailing_logits(theirs, TOKENS)
    assert_exact(model, expected)
    assert_near(Evaluator(model, CpuBackend, CONTEXT).logits(TOKENS, 7), expected)


@pytest.mark.parametrize("scale", [None, 0.0])
def test_absent_keys_take_their_defaults(tmp_path, scale):
    theirs = random_bailing(norm_topk_prob=False, routed_scaling_factor=1.0)
    absent = dict.fromkeys(["kda.safe_gate", "expert_weights_norm", "expert_shared_feed_forward_length"])
    checkpoint = write_bailing(tmp_path / "model.gguf", theirs, absent | {"expert_weights_scale": scale})
    assert_exact(load_model(checkpoint), bailing_logits(theirs, TOKENS))


@pytest.mark.parametrize(
    ("key", "value"),
    [("kda.safe_gate", False), ("rope.dimension_sections", [1, 1, 1, 0]), ("kda.gate_lower_bound", 1.0)],
)
def test_unsupported_variants_are_refused_by_key(tmp_path, key, value):
    checkpoint = write_bailing(tmp_path / "model.gguf", random_bailing(), {key: value})
    with pytest.raises(InputError, match=key):
        load_model(checkpoint)


def test_the_ling_shaped_file_has_the_tensors_of_the_real_one():
    """The figures are from llama.cpp's log of loading Ling-3.0-tiny Q4_K_M."""
    tensors = all_tensors()
    assert Counter(tensor.kind for tensor in tensors) == {"F32": 215, "Q5_0": 6, "Q4_K": 272, "Q6_K": 33}
    assert sum(tensor.size for tensor in tensors) == 4_817_378_944


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_0", "Q6_K"])
def test_its_random_blocks_are_centred_and_scaled(kind):
    blocks = random_blocks(np.random.default_rng(0), kind, 1 << 18, 0.02)
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    assert abs(weights.mean()) < 2e-4
    assert weights.std() == pytest.approx(0.02, rel=0.02)
