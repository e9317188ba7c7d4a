"""An input is a config.json with an SDNQ config. Its extra key "tensors" gives their types and shapes."""

import json
import math
import os
from contextlib import suppress

from pipe.errors import InputError
from pipe.formats.io import virtual
from pipe.formats.io.reads import read_into
from pipe.formats.sdnq.config import parse_config
from pipe.formats.sdnq.opening import open_sdnq
from pipe.formats.sdnq.packing import packed_shape
from pipe.models.registry import load_model
from tests.fuzz import safetensors_target
from tests.fuzz.mutations import words_in, written

WORDS = [*words_in("formats/sdnq"), "uint4", "int5", "minimum_6bit", "0.1.9", "*.q_proj.*", ".mlp", "BF16"]
_WIDTH, _DATA_BYTES = 64, 1 << 20
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    **dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), _WIDTH),
    **dict.fromkeys(("num_attention_heads", "num_hidden_layers"), 1),
    "tie_word_embeddings": True,
}
_ROWS = {"weight": ["I8", _WIDTH, _WIDTH], "scale": ["F32", _WIDTH, 1]}
_STORAGES = [
    (
        {"modules_to_not_convert": [".norm", "embed_tokens", "a.*.b"], "modules_dtype_dict": {"int4": ["x"]}},
        _ROWS,
    ),
    (
        {"use_quantized_matmul": True, "modules_to_not_use_matmul": ["x"]},
        _ROWS | {"scale": ["F32", 1, _WIDTH]},
    ),
    (
        {
            "use_svd": True,
            "svd_rank": 8,
            "use_hadamard": True,
            "modules_quant_config": {"x": {"group_size": 8}},
        },
        _ROWS | {"svd_up": ["BF16", _WIDTH, 8], "svd_down": ["BF16", 8, _WIDTH]},
    ),
    (
        {"weights_dtype": "uint3", "group_size": 32, "sdnq_version": "0.1.9"},
        {"weight": ["U8", *packed_shape(_WIDTH**2, 3)]}
        | {part: ["F16", _WIDTH, 2, 1] for part in ("scale", "zero_point")},
    ),
]


def seeds(folder, thorough):
    norms = ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm")
    floats = {f"model.{name}.weight": ["F32", _WIDTH] for name in norms}
    floats["model.embed_tokens.weight"] = ["BF16", _WIDTH, _WIDTH]
    linears = [*(f"self_attn.{name}" for name in "qkvo"), *(f"mlp.{name}" for name in ("gate", "up", "down"))]
    for settings, parts in _STORAGES:
        config = {"quant_method": "sdnq", "weights_dtype": "int8"} | settings
        tensors = {f"model.layers.0.{name}_proj.{part}": parts[part] for name in linears for part in parts}
        yield encode(_MODEL | {"quantization_config": config, "tensors": floats | tensors})
        yield encode(config)


def read(data, folder):
    config = parse_config(folder / "config.json", data)
    for name in ("model.layers.0.mlp.up_proj.weight", "x.weight"):
        with suppress(InputError):
            config.recipe(name)
    try:
        header = _header(json.loads(data)["tensors"])
    except (AttributeError, KeyError, TypeError, ValueError):
        return
    written(folder / "config.json", data)
    written(folder / "model.safetensors", safetensors_target.encode(header))
    os.truncate(folder / "model.safetensors", _DATA_BYTES)
    virtual._MOUNTED.clear()
    checkpoint = open_sdnq(folder)
    for tensor in checkpoint.tensors.values():
        read_into(tensor, memoryview(bytearray(min(tensor.nbytes, 64))))
    load_model(checkpoint)


def _header(tensors):
    header, end = {}, 0
    for name, (dtype, *shape) in tensors.items():
        start, end = end, end + math.prod(map(int.__index__, shape)) * _ITEM_BYTES.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    return header


def decode(data, folder):
    return json.loads(data)


def encode(tree):
    return json.dumps(tree).encode()
