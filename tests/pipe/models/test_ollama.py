"""Small random models, written again in Ollama's layout, against the ordinary files."""

import gguf
import numpy as np
import pytest

from bench.support.logits import Evaluator, exact_backend
from pipe.errors import InputError
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from tests.support.models.architectures import TOKENS
from tests.support.models.llama4 import CHUNK, random_llama4

OTHER_PARTS = ("v.blk.0.attn_q.weight", "mm.0.weight", "a.conv1d.0.weight", "mtp.fc.weight")
QWEN35 = {
    "tensors": {"ssm_dt.bias": "ssm_dt"},
    "keys": {
        "attention.head_count_kv": [0, 2, 0],
        "attention.recurrent_layers": None,
        "full_attention_interval": None,
        "ssm.v_head_reordered": True,
    },
}
LAYOUTS = {
    "gpt-oss": {
        "architecture": "gptoss",
        "tensors": {
            "attn_output": "attn_out",
            "attn_sinks.weight": "attn_sinks",
            "post_attention_norm": "ffn_norm",
        },
        "keys": dict.fromkeys(
            ["rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length"]
        ),
    },
    "kimi-k2": {  # GLM-4.7-Flash has the same layers
        "architecture": "glm4moelite",
        "keys": {
            "attention.head_count_kv": 4,
            "attention.key_length": 48,
            "attention.value_length": 32,
            "attention.key_length_mla": 80,
            "attention.value_length_mla": 64,
            "expert_group_count": None,
            "expert_group_used_count": None,
        },
    },
    "qwen3moe": {
        "keys": {"expert_feed_forward_length": None, "expert_weights_norm": None, "norm_top_k_prob": True}
    },
    "mistral3": {
        "keys": {
            **dict.fromkeys(
                f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow", "log_multiplier")
            ),
            "attention.temperature_scale": None,
            "rope.scaling.beta_fast": 2.0,
            "rope.scaling.beta_slow": 0.5,
            "rope.scaling.mscale_all_dim": 0.5,
            "rope.scaling_beta": 0.3,
        }
    },
    "gemma3": {"keys": {"rope.freq_base": None, "rope.freq_base_swa": None, "rope.local.freq_base": 500.0}},
    "qwen3next": QWEN35,
    "qwen35": QWEN35,
    "qwen35moe": QWEN35,
    "gemma4-moe": {
        "tensors": {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
        "keys": {"expert_feed_forward_length": None},
    },
}


def as_blob(checkpoint, folder, architecture=None, tensors=None, keys=None, extra=OTHER_PARTS):
    """`tensors` replaces parts of names. A value of None in `keys` removes that key."""
    prefix, architecture = f"{checkpoint.architecture}.", architecture or checkpoint.architecture
    own = {key.removeprefix(prefix): value for key, value in checkpoint.metadata.items() if prefix in key}
    writer = gguf.GGUFWriter(path := folder / f"sha256-{'0' * 64}", architecture)
    for key, value in (own | (keys or {})).items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name in extra:
        writer.add_tensor(name, np.ones((2, 2, 32), np.float32))
    for tensor in gguf.GGUFReader(checkpoint.path).tensors:
        name = tensor.name
        for usual, theirs in (tensors or {}).items():
            name = name.replace(f".{usual}", f".{theirs}")
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return open_model(path)


def logits(checkpoint):
    return Evaluator(load_model(checkpoint), exact_backend, len(TOKENS)).logits(TOKENS, len(TOKENS))


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_blob_gives_the_logits_of_the_ordinary_file(converted, tmp_path, case):
    ordinary = converted(case)
    blob = as_blob(ordinary, tmp_path, **LAYOUTS[case])
    assert blob.architecture == ordinary.architecture
    for theirs in (*OTHER_PARTS, *LAYOUTS[case].get("tensors", {}).values()):
        assert any(theirs in name for name in blob.stored)
    np.testing.assert_array_equal(logits(blob), logits(ordinary))


@pytest.mark.parametrize(("layers", "factor", "cap"), [(26, None, 0), (34, 8, 30), (48, 8, 30), (62, 8, 30)])
def test_gemma3_gets_the_values_that_its_blobs_leave_to_the_runner(converted, tmp_path, layers, factor, cap):
    absent = ("attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.scaling.factor")
    keys = dict.fromkeys(absent) | {"block_count": layers, "final_logit_softcapping": 30.0}
    metadata = as_blob(converted("gemma3"), tmp_path, keys=keys).metadata
    found = [metadata.get(f"gemma3.{key}") for key in (*absent, "final_logit_softcapping")]
    assert found == [1e-6, 1e6, factor, cap]


def test_llama4_has_keys_of_its_own_for_the_chunk_and_the_norm(tmp_path):
    ordinary = random_llama4(tmp_path / "model.gguf")
    expected = logits(ordinary)
    for normalizes in (True, False):
        keys = {"attention.sliding_window": None, "attention.chunk_size": CHUNK, "use_qk_norm": normalizes}
        assert np.array_equal(logits(as_blob(ordinary, tmp_path, keys=keys)), expected) == normalizes


@pytest.mark.parametrize(
    ("case", "theirs", "usual"),
    [
        ("qwen3moe", {"norm_top_k_prob": False, "expert_weights_norm": None}, {"expert_weights_norm": False}),
        ("qwen35", {"ssm.v_head_reordered": False}, {"ssm.grouped_value_heads": True}),
    ],
)
def test_switches_that_change_the_logits(converted, tmp_path, case, theirs, usual):
    got = logits(as_blob(converted(case), tmp_path, keys=theirs))
    assert not np.allclose(got, logits(converted(case)), atol=1e-3)
    np.testing.assert_array_equal(got, logits(as_blob(converted(case), tmp_path, keys=usual)))


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("blk.0.ffn_gate_up_exps.weight", "first layout of gpt-oss.*ollama pull"),
        ("blk.0.attn_out.weight", "blk.0.attn_output.weight twice"),
    ],
)
def test_blobs_that_would_be_misread_are_refused(converted, tmp_path, extra, cause):
    with pytest.raises(InputError, match=cause):
        as_blob(converted("gpt-oss"), tmp_path, "gptoss", extra=[extra])
