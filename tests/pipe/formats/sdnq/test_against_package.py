"""Both directions against the real sdnq package, on small random models."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from bench.support.sdnq_package import dequantized, logits
from pipe.backends.cpu.backend import CpuBackend
from pipe.formats.locate import open_model
from pipe.formats.sdnq.folder import read_folder
from pipe.formats.sdnq.packing import pack_codes, unpack_codes
from tests.support.models.sdnq_models import SMALL, TOKENS, convert, named_release, pipe_logits, write_random

MATMUL = {"use_quantized_matmul": True}
# sdnq saves the keys sorted, so the first hit must also be the first in that order.
EVERY_TYPE = {
    "int2": ["model.layers.0.self_attn.q_proj.weight"],
    "uint2": [".model.layers.0.self_attn.k"],
    "int3": ["*.0.self_attn.v_proj"],
    "uint3": ["model.layers.0.*o_proj*"],
    "int4": ["model.layers.0.mlp.gate_proj.weight"],
    "int5": ["model.layers.0.mlp.up_proj.weight"],
    "uint5": ["model.layers.0.mlp.down_proj.weight"],
    "minimum_6bit": ["q_proj"],
    "uint6": ["k_proj"],
    "int7": ["v_proj"],
    "minimum_uint7": [".model.layers.1.self_attn.o"],
    "uint8": ["gate_proj"],
    "int8": ["up_proj"],
}
CASES = {
    "int8 transposed": MATMUL,
    "every type": {"weights_dtype": "uint4", "modules_dtype_dict": EVERY_TYPE, **MATMUL},
    "overrides": {
        "group_size": 32,
        "quant_embedding": True,
        "add_skip_keys": False,
        "modules_to_not_convert": ["v_proj"],
        "modules_to_not_use_matmul": ["o_proj"],
        "modules_quant_config": {
            "self_attn": {"group_size": -1},
            "down_proj": {"weights_dtype": "int3", "group_size": 20, "use_svd": True, "svd_rank": 4},
        },
        **MATMUL,
    },
    "svd and hadamard": {"weights_dtype": "uint4", "use_svd": True, "svd_rank": 8, "use_hadamard": True},
    "square svd factors": {"use_svd": True, "svd_rank": 64, "use_hadamard": True, **MATMUL},
}


@pytest.fixture(scope="module", params=["newest", "old"])
def sdnq(request):
    return named_release(request.param)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("source"), attention_bias=True, shard="200KB")


def assert_agreement(sdnq, folder):
    model, ours = sdnq.load(folder), read_folder(folder)
    theirs = dequantized(model)
    assert len(theirs) >= 12
    assert theirs.keys() == {name for name, each in ours.parameters.items() if hasattr(each, "scales")}
    for name, values in theirs.items():
        matrix = ours.parameters[name]
        # Only a plain matmul is free of any order of operations.
        tolerance = 1e-6 * bool(matrix.offsets or matrix.low_rank or matrix.rotation)
        np.testing.assert_allclose(ours.read(name), values, rtol=0, atol=tolerance, err_msg=name)
    np.testing.assert_allclose(pipe_logits(folder), logits(model, TOKENS), atol=2e-4)


def stored(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


@pytest.mark.parametrize("case", CASES)
def test_each_reads_what_the_other_writes(sdnq, source, tmp_path, case):
    sdnq.quantize(source, tmp_path / "theirs", SMALL | CASES[case], max_shard_size="100KB")
    assert_agreement(sdnq, tmp_path / "theirs")
    convert(source, tmp_path / "ours", sdnq_version=sdnq.version, **CASES[case])
    assert_agreement(sdnq, tmp_path / "ours")

    ours, theirs, original = stored(tmp_path / "ours"), stored(tmp_path / "theirs"), stored(source)
    assert {n: (t.shape, t.dtype) for n, t in ours.items()} == {
        n: (t.shape, t.dtype) for n, t in theirs.items()
    }
    folders = [read_folder(tmp_path / side) for side in ("ours", "theirs")]
    for name in theirs:
        if f"{name.rpartition('.')[0]}.svd_up" not in theirs:
            assert torch.equal(ours[name], theirs[name]), name
        elif name.endswith(".weight"):  # a randomized SVD differs, but should be as good
            errors = [np.linalg.norm(each.read(name) - original[name].numpy()) for each in folders]
            assert errors[0] < 1.1 * errors[1] + 1e-4, name


def test_scales_in_the_models_own_type(tmp_path):
    sdnq, settings = named_release("newest"), {"weights_dtype": "uint4", "dequantize_fp32": False}
    source = write_random(tmp_path / "source", dtype=torch.bfloat16, tie_word_embeddings=True)
    sdnq.quantize(source, tmp_path / "theirs", SMALL | settings)
    ours, theirs = stored(convert(source, tmp_path / "ours", **settings)), stored(tmp_path / "theirs")
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert ours["model.layers.0.mlp.up_proj.scale"].dtype == torch.bfloat16
    assert_agreement(sdnq, tmp_path / "ours")
    assert open_model(tmp_path / "ours").tensors["token_embd.weight"].type.name == "BF16"


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_svd": True, "svd_rank": 8, "use_hadamard": True}, {"weights_dtype": "uint6"}],
    ids=["int8", "svd and hadamard", "uint6"],
)
def test_activations_lose_less_than_in_the_packages_matmul(tmp_path, settings):
    source = write_random(tmp_path / "source", num_hidden_layers=1)
    settings = settings | MATMUL | {"add_skip_keys": False, "modules_to_not_convert": ["self_attn"]}
    folder, tokens = convert(source, tmp_path / "sdnq", **settings), list(range(32))
    theirs = logits(named_release("newest").load(folder), tokens)
    rounded, exact = pipe_logits(folder, CpuBackend, tokens), pipe_logits(folder, tokens=tokens)
    assert 0 < np.median(abs(rounded - exact)) < np.median(abs(theirs - exact)) < 0.03 * exact.std()


@pytest.mark.parametrize("shard", ["model.safetensors-00001-of-00001", "model-1-of-1"])
def test_shards_of_any_name_get_the_index_that_loaders_seek(tmp_path, shard):
    source, name = write_random(tmp_path / "source"), f"{shard}.safetensors"
    index = json.dumps({"weight_map": dict.fromkeys(stored(source), name)})
    (source / "model.safetensors").rename(source / name)
    for each in ("model.safetensors.index.json", "model.safetensors.index.fp16.json"):
        (source / each).write_text(index)
    folder = convert(source, tmp_path / "sdnq", weights_dtype="INT8")
    assert [path.name for path in folder.glob("*index*")] == ["model.safetensors.index.json"]
    assert len(dequantized(named_release("newest").load(folder))) == 14


def test_a_head_that_the_text_config_ties_is_not_quantized(tmp_path, edit_json, capsys):
    source = write_random(tmp_path / "source")
    edit_json(source / "config.json", tie_word_embeddings=None, text_config={"tie_word_embeddings": True})
    tensors = stored(convert(source, tmp_path / "sdnq", add_skip_keys=False, quant_embedding=True))
    assert not tensors.keys() & {"lm_head.scale", "model.embed_tokens.scale"}
    assert "in spite of quant_embedding" in capsys.readouterr().err


@pytest.mark.parametrize("bits", range(2, 8))
@pytest.mark.parametrize("signed", [True, False])
def test_packing(bits, signed):
    codes = np.random.default_rng(bits).integers(0, 2**bits, 1024) - signed * 2 ** (bits - 1)
    name = f"{'' if signed else 'u'}int{bits}"
    theirs = named_release("newest").package.packed_int.pack_int(torch.tensor(codes).to(torch.int8), name)
    assert pack_codes(codes, bits, signed).tolist() == theirs.flatten().tolist()
    assert unpack_codes(theirs.numpy(), bits, signed).tolist() == codes.tolist()
