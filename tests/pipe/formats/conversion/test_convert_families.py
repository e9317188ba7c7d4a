"""The ways in which one model may be saved, and the settings that GGUF cannot state."""

import json
from contextlib import suppress

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bench.support.logits import Evaluator, exact_backend
from pipe.errors import InputError
from pipe.formats.conversion.convert import convert
from pipe.formats.conversion.describe import describe_weights
from pipe.formats.gguf.reader import open_gguf
from pipe.models.registry import load_model
from tests.support.models.architectures import TOKENS
from tests.support.models.checkpoints import MORE_CASES, WRAPPERS, any_model, save_mxfp4, save_wrapped


def converted(folder, quant="f32"):
    convert(folder, folder / "out.gguf", quant)
    return folder / "out.gguf"


def saved(case, parent):
    any_model(case).save_pretrained(parent / "model")
    return parent / "model"


def assert_same_model(first, second):
    """Folders of one name give the same file."""
    assert converted(first).read_bytes() == converted(second).read_bytes()


@pytest.mark.parametrize("case", MORE_CASES)
def test_logits_equal_transformers(tmp_path, case):
    with torch.no_grad():
        expected = any_model(case)(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    model = load_model(open_gguf(converted(saved(case, tmp_path))))
    got = Evaluator(model, exact_backend, len(TOKENS)).logits(TOKENS, len(TOKENS))
    np.testing.assert_allclose(got, expected, atol=2e-4)


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe", "deepseek-v3", "glm4moe", "bailingmoe3"])
def test_names_in_memory_and_published_names_give_one_file(tmp_path, case):
    published, in_memory = saved(case, tmp_path / "a"), saved(case, tmp_path / "b")
    safetensors.torch.save_model(any_model(case), in_memory / "model.safetensors")
    names = [
        safetensors.torch.load_file(each / "model.safetensors").keys() for each in (published, in_memory)
    ]
    assert names[0] != names[1]
    assert_same_model(published, in_memory)


@pytest.mark.parametrize("case", WRAPPERS)
def test_a_multimodal_model_gives_its_text_model(tmp_path, case):
    wrapped = save_wrapped(case, tmp_path / "b" / "model")
    assert any("vis" in name for name in safetensors.torch.load_file(wrapped / "model.safetensors"))
    assert_same_model(saved(case, tmp_path / "a"), wrapped)


def test_gemma_as_published(tmp_path, edit_json):
    """The sizes of full layers are named once, and layers that share a cache still have key weights."""
    published = saved("gemma4-e2b", tmp_path / "b")
    edit_json(
        published / "config.json", per_layer_config=None, global_head_dim=64, num_global_key_value_heads=1
    )
    tensors = safetensors.torch.load_file(published / "model.safetensors")
    tensors["model.layers.5.self_attn.k_proj.weight"] = torch.ones(128, 64)
    safetensors.torch.save_file(tensors, published / "model.safetensors")
    assert_same_model(saved("gemma4-e2b", tmp_path / "a"), published)


def test_mxfp4_experts_keep_their_values(tmp_path):
    source = save_mxfp4(tmp_path)
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(converted(tmp_path, "Q8_0")).tensors}
    for part, theirs, rows in [
        ("gate", "gate_up", np.s_[::2]),
        ("up", "gate_up", np.s_[1::2]),
        ("down", "down", np.s_[:]),
    ]:
        blocks, scales = (
            source[f"model.layers.2.mlp.experts.{theirs}_proj_{kind}"] for kind in ("blocks", "scales")
        )
        expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT[:, rows]
        ours = written[f"blk.2.ffn_{part}_exps.weight"]
        assert ours.tensor_type.name == "MXFP4"
        np.testing.assert_array_equal(gguf.dequantize(ours.data, ours.tensor_type), expected)

    del source["model.layers.0.mlp.experts.down_proj_scales"]
    safetensors.torch.save_file(source, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="down_proj_scales is missing"):
        converted(tmp_path)


def config_and_names(case):
    model = any_model(case)
    names = [name for name in model.state_dict() if name != "lm_head.weight"] + ["lm_head.weight"]
    return json.loads(model.config.to_json_string()), names


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        (
            "qwen2",
            {"use_sliding_window": True, "max_window_layers": 1, "layer_types": None},
            "use_sliding_window",
        ),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3moe", {"num_hidden_layers": 2}, "no place for the tensor 'model.layers.2"),
        ("qwen35", {"layer_types": ["full_attention"]}, "layer_types should say"),
        ("qwen35", {"linear_num_value_heads": 5}, "not a multiple"),
        ("gpt-oss", {"swiglu_limit": 5}, "swiglu_limit 5"),
        ("deepseek-v3", {"quantization_config": {"quant_method": "fp8"}}, "method 'fp8'"),
        ("deepseek-v3", {"quantization_config": {"quant_method": "mxfp4"}}, "method 'mxfp4'"),
        ("deepseek-v3", {"rope_parameters": YARN | {"mscale": 1, "mscale_all_dim": 0.5}}, "equal mscale"),
        ("deepseek-v3", {"num_hidden_layers": 1}, "no place for the tensor 'model.layers.2"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("glm4moe", {"use_qk_norm": False}, "no place for the tensor .*k_norm"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 64}}}, "all layers of one type alike"),
        ("llama4", {"no_rope_layers": [0, 1, 1, 1]}, "no_rope_layers"),
        ("llama4", {"use_qk_norm": False}, "use_qk_norm"),
        ("bailingmoe3", {"kda_safe_gate": False}, "kda_safe_gate"),
    ],
)
def test_what_gguf_cannot_state_is_refused_by_name(tmp_path, case, changes, cause):
    config, names = config_and_names(case)
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(InputError, match=cause):
        describe_weights(tmp_path, names)


@pytest.mark.parametrize(
    "case", ["qwen35moe", "gpt-oss", "deepseek-v2", "gemma4-e2b", "llama4", "bailingmoe3"]
)
def test_odd_settings_describe_whole_tensors_or_raise_input_error(tmp_path, case):
    config, names = config_and_names(case)
    odd = [None, -1, 0, 1, 7, 0.5, 10**12, True, "x", [], [[]], [-1], {"0": {}}]
    dice, described = np.random.default_rng(0), 0
    for key in config:
        for choice in dice.permutation(len(odd))[:5]:
            (tmp_path / "config.json").write_text(json.dumps(config | {key: odd[choice]}))
            with suppress(InputError):
                for weight in describe_weights(tmp_path, names):
                    values = sum(piece.height * piece.width for piece in weight.pieces)
                    assert weight.values is not None or values == np.prod(weight.shape, dtype=object), key
                described += 1
    assert 0 < described < 5 * len(config)
