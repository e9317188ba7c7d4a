"""Conversions of random transformers models, read back with the gguf package."""

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half

from pipe.formats.conversion.convert import convert
from pipe.formats.gguf.reader import open_gguf
from tests.support.tensors import read_float32

SIZES = {
    "vocab_size": 1100,  # more than one slab
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GRANITE = {
    "attention_multiplier": 0.25,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.5,
    "logits_scaling": 6,
}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 8},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 12, "num_experts_per_tok": 3},
    "granitemoe": {"num_local_experts": 3, "tie_word_embeddings": True, **GRANITE},
}


def random_model(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model.to(torch.bfloat16)


def expected_tensors(model):
    """By the gguf package's names, and before the rows of queries and keys are reordered."""
    names, expected = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, parameter in model.named_parameters():
        values, block = parameter.detach().float().numpy(), f"blk.{[*name.split('.'), ''][2]}"
        if name.endswith("gate_up_proj"):
            halves = np.split(values, 2, axis=1)
            expected[f"{block}.ffn_gate_exps.weight"], expected[f"{block}.ffn_up_exps.weight"] = halves
        elif name.endswith("experts.down_proj"):
            expected[f"{block}.ffn_down_exps.weight"] = values
        elif name.endswith("router.weight"):
            expected[f"{block}.ffn_gate_inp.weight"] = values
        else:
            expected[names.get_name(name, (".weight", ".bias"))] = values
    return expected


def rope_pairs(head_size):
    """A head's rows, each followed by the one that transformers rotates it with."""
    partners = rotate_half(torch.arange(head_size)).abs().tolist()
    return [row for first in range(head_size // 2) for row in (first, partners[first])]


@pytest.mark.parametrize("layout", ["published", "in memory"])
@pytest.mark.parametrize("kind", MODELS)
def test_every_weight_arrives(tmp_path, kind, layout):
    model = random_model(kind)
    if layout == "published":
        model.save_pretrained(tmp_path, max_shard_size="150KB")
        assert (tmp_path / "model.safetensors.index.json").exists()
    else:
        model.config.save_pretrained(tmp_path)
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    convert(tmp_path, tmp_path / "out.gguf", "f32")

    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    expected, head_size = expected_tensors(model), model.model.layers[0].self_attn.head_dim
    assert written.keys() == expected.keys()
    for name, values in expected.items():
        if ".attn_q." in name or ".attn_k." in name:
            heads = np.split(values, len(values) // head_size)
            values = np.concatenate([head[rope_pairs(head_size)] for head in heads])
        np.testing.assert_array_equal(written[name], values, name, strict=True)

    converted, config = open_gguf(tmp_path / "out.gguf"), model.config
    assert converted.architecture == ("granitemoe" if kind == "granitemoe" else "llama")
    keys = {
        gguf.Keys.LLM.BLOCK_COUNT: 2,
        gguf.Keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        gguf.Keys.LLM.EMBEDDING_LENGTH: 64,
        gguf.Keys.LLM.FEED_FORWARD_LENGTH: 32,
        gguf.Keys.Attention.HEAD_COUNT: 4,
        gguf.Keys.Attention.HEAD_COUNT_KV: 2,
        gguf.Keys.Attention.KEY_LENGTH: head_size,
        gguf.Keys.Attention.LAYERNORM_RMS_EPS: np.float32(config.rms_norm_eps),
        gguf.Keys.Rope.DIMENSION_COUNT: head_size,
        gguf.Keys.Rope.FREQ_BASE: config.rope_parameters["rope_theta"],
        gguf.Keys.LLM.EXPERT_COUNT: getattr(config, "num_local_experts", None),
        gguf.Keys.LLM.EXPERT_USED_COUNT: getattr(config, "num_experts_per_tok", None),
        gguf.Keys.Attention.SCALE: getattr(config, "attention_multiplier", None),
        gguf.Keys.LLM.EMBEDDING_SCALE: getattr(config, "embedding_multiplier", None),
        gguf.Keys.LLM.RESIDUAL_SCALE: getattr(config, "residual_multiplier", None),
        gguf.Keys.LLM.LOGIT_SCALE: getattr(config, "logits_scaling", None),
    }
    assert {key: converted.metadata.get(key.format(arch=converted.architecture)) for key in keys} == keys


@pytest.mark.parametrize("quant", ["f16", "Q8_0", "q4_0"])
@pytest.mark.parametrize("experts", [False, True])
def test_matrices_are_quantized_as_a_whole_would_be(folder, tmp_path, quant, experts):
    if experts:
        random_model("mixtral").save_pretrained(folder)
    convert(folder, tmp_path / "exact.gguf", "f32")
    convert(folder, tmp_path / "small.gguf", quant)
    exact = open_gguf(tmp_path / "exact.gguf").tensors
    for tensor in gguf.GGUFReader(tmp_path / "small.gguf").tensors:
        if "norm" in tensor.name or "gate_inp" in tensor.name:
            assert tensor.tensor_type.name == "F32"
        else:
            rows_of_48 = tensor.name == "blk.0.ffn_down.weight"
            assert tensor.tensor_type.name == ("F16" if rows_of_48 else quant.upper())
        whole = gguf.quantize(read_float32(exact[tensor.name]), tensor.tensor_type)
        assert tensor.data.tobytes() == whole.tobytes()


@pytest.fixture(params=["rope_scaling", "rope_parameters"])
def with_rope(request, folder, edit_json):
    """Returns the conversion, and transformers' rotation for the same config.json."""

    def build(kind, **scaling):
        if request.param == "rope_scaling":
            edit_json(folder / "config.json", rope_theta=500, rope_scaling={"type": kind, **scaling})
        else:
            edit_json(
                folder / "config.json", rope_parameters={"rope_type": kind, "rope_theta": 500, **scaling}
            )
        convert(folder, folder / "out.gguf")
        rotation = LlamaRotaryEmbedding(transformers.LlamaConfig.from_json_file(folder / "config.json"))
        return open_gguf(folder / "out.gguf"), rotation

    return build


def plain_frequencies(model):
    return model.real("llama.rope.freq_base") ** (-np.arange(8) / 8)


def test_linear_rope(with_rope):
    model, rotation = with_rope("linear", factor=4.0)
    assert model.text("llama.rope.scaling.type") == "linear"
    frequencies = plain_frequencies(model) / model.real("llama.rope.scaling.factor")
    np.testing.assert_allclose(frequencies, rotation.inv_freq, rtol=1e-6)


def test_llama3_rope(with_rope):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
    model, rotation = with_rope("llama3", factor=8.0, **bands)
    divisors = read_float32(model.tensors["rope_freqs.weight"])
    assert len(set(divisors)) > 2
    np.testing.assert_allclose(plain_frequencies(model) / divisors, rotation.inv_freq, rtol=1e-6)


@pytest.mark.parametrize("extra", [{}, {"attention_factor": 1.5}, {"mscale": 2.0, "mscale_all_dim": 0.5}])
def test_yarn_rope(with_rope, extra):
    model, rotation = with_rope("yarn", factor=4.0, original_max_position_embeddings=512, **extra)
    keys = [
        model.metadata[f"llama.rope.scaling.{key}"] for key in ("type", "factor", "original_context_length")
    ]
    assert keys == ["yarn", 4, 512]
    magnitude = model.real("llama.rope.scaling.attn_factor", 1) * (1 + 0.1 * np.log(4))
    assert magnitude == pytest.approx(rotation.attention_scaling)
