"""Small random checkpoints for the SDNQ tests, and the releases of the sdnq package that judge them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bench.support.logits import Evaluator, exact_backend
from bench.support.sdnq_package import dequantized, release
from pipe.formats.locate import open_model
from pipe.formats.sdnq.config import parse_config
from pipe.formats.sdnq.convert import convert_to_sdnq
from pipe.models.registry import load_model

OLD_RELEASE = "PIPE_SDNQ_OLD"  # a folder made by `pip install --no-deps --target FOLDER sdnq==0.1.9`
TOKENS = np.random.default_rng(0).integers(0, 96, 24).tolist()  # sdnq rounds activations from 32 rows on
SMALL = {"minimum_allowed_numel": 0}


def named_release(name):
    if name == "newest":
        return release()
    if not os.environ.get(OLD_RELEASE):
        pytest.skip(f"{OLD_RELEASE} is not set")
    return release(Path(os.environ[OLD_RELEASE]))


def write_random(folder, model_type="llama", dtype=torch.float32, shard="1GB", **changes):
    """The query and output projections are square, which hides a missed transposition from any shape."""
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 96}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | changes)
    )
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def convert(source, output, **settings):
    config = json.dumps({"quant_method": "sdnq"} | SMALL | settings).encode()
    convert_to_sdnq(source, output, parse_config(Path("config.json"), config))
    return output


def pipe_logits(folder, backend=exact_backend, tokens=TOKENS, stages=1):
    return Evaluator(load_model(open_model(folder)), backend, len(tokens), stages).logits(tokens, len(tokens))


def quantize_linears(package, source, output, wanted, **settings):
    """The package quantizes the `wanted` matrices as linear layers, whatever transformers makes of them.

    Returns the folder of floats that it dequantizes them to.
    """
    tensors, root = load_file(source / "model.safetensors"), torch.nn.Module()
    for name in filter(wanted, list(tensors)):
        *path, last, _ = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, torch.nn.Linear(*tensors[name].shape[::-1], bias=False))
        getattr(parent, last).weight.data = tensors[name].clone()
    config = package.SDNQConfig(add_skip_keys=False, **SMALL | settings)
    package.sdnq_post_load_quant(root, quantization_config=config)
    floats = {name: torch.from_numpy(values) for name, values in dequantized(root).items()}
    for folder, changed in ((output, root.state_dict()), (output.with_name("floats"), floats)):
        folder.mkdir()
        merged = {name: tensor.contiguous() for name, tensor in (tensors | changed).items()}
        save_file(merged, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_bytes((source / "config.json").read_bytes())
    config.to_json_file(output / "quantization_config.json")
    return folder
