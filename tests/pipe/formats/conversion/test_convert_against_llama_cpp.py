"""Every tensor and model key against llama.cpp's converter. See docs/internals/compatibility.md."""

import json

import gguf
import numpy as np
import pytest

from pipe.formats.conversion.convert import convert
from pipe.formats.gguf.reader import open_gguf
from tests.support.llama_cpp_converter import convert_all
from tests.support.llama_cpp_source import on_request
from tests.support.models.architectures import CASES, CONVERTIBLE, save_model
from tests.support.models.checkpoints import any_model, save_mxfp4

pytestmark = on_request

ALL_CASES = (*CONVERTIBLE, "gpt-oss-mxfp4", "llama4", "glm4moe-lite", "bailingmoe3")
PREDICTING = ("qwen35", "glm4moe", "bailingmoe3")
# What llama.cpp joins, by its parts.
JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
# Keys that pipe leaves out when they say nothing.
SILENT = {"rope.scaling.yarn_beta_slow": 1, "expert_group_count": 1, "expert_group_used_count": 1}
# llama.cpp reads Ling's settings only as its makers spell them.
LING_AS_PUBLISHED = {
    "architectures": ["BailingMoeV3ForCausalLM"],
    "model_type": "unknown",  # or transformers would respell them
    "head_dim": 20,
    "n_group": 4,
    "norm_topk_prob": True,
    "score_function": "sigmoid",
    "no_kda_lora": True,
    "gated_attention_proj_granularity_type": "head_wise",
    "moe_shared_expert_intermediate_size": 38,
}


def save(case, folder):
    if case in CASES:
        save_model(case, folder)
    elif case == "gpt-oss-mxfp4":
        save_mxfp4(folder)
    else:
        any_model(case).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if case == "bailingmoe3":
        config = {key: value for key, value in config.items() if key != "linear_head_dim"} | LING_AS_PUBLISHED
    if case == "glm4moe-lite":
        config["first_k_dense_replace"] = 1
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def files(llama_cpp_source, tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("both"), []
    for case in ALL_CASES:
        save(case, root / case)
        convert(root / case, root / f"{case}.ours.gguf", "f32")
        jobs.append((root / case, root / f"{case}.theirs.gguf", *["--no-mtp"] * case.startswith(PREDICTING)))
    convert_all(llama_cpp_source, jobs)
    return root


def tensors(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def model_keys(path):
    checkpoint = open_gguf(path)
    return {
        key.partition(".")[2]: np.asarray(value).tolist()
        for key, value in checkpoint.metadata.items()
        if key.startswith(f"{checkpoint.architecture}.")
    }


@pytest.mark.parametrize("case", ALL_CASES)
def test_the_same_tensors(files, case):
    ours, theirs = (tensors(files / f"{case}.{whose}.gguf") for whose in ("ours", "theirs"))
    for name, expected in theirs.items():
        kind = name.split(".")[-2]
        parts = [ours.pop(name.replace(kind, part)) for part in JOINED.get(kind, [kind])]
        got = np.concatenate(parts, axis=-2) if kind in JOINED else parts[0]
        if name.endswith(("ssm_a", "rope_freqs.weight")):  # computed, so the last bit may differ
            np.testing.assert_allclose(got, expected, rtol=2e-7, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(got, expected, name, strict=True)
    assert not ours


@pytest.mark.parametrize("case", ALL_CASES)
def test_each_of_their_keys(files, case):
    ours, theirs = (model_keys(files / f"{case}.{whose}.gguf") for whose in ("ours", "theirs"))
    if case == "qwen35moe":
        del theirs["feed_forward_length"]  # of no layer
    assert {key: (SILENT | ours).get(key) for key in theirs} == theirs
