import json

import numpy as np
import pytest
import torch

from bench.support.sdnq_package import dequantized
from pipe.formats.sdnq.folder import read_folder
from tests.support.models.sdnq_models import named_release, write_random

# As sdnq 0.1.9 saves one for a diffusion transformer.
CONFIG = {
    "add_skip_keys": False,
    "dynamic_loss_threshold": None,
    "group_size": 0,
    "modules_to_not_convert": [".proj_out", "embed_tokens", "lm_head", "time_embedder", "norm"],
    "quant_method": "sdnq",
    "sdnq_version": "0.1.9",
    "use_quantized_matmul": True,
    "weights_dtype": "int8",
}


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "settings.json").write_text(json.dumps(CONFIG))
    return path


def test_a_diffusion_model_converts_and_is_inspected_but_does_not_run(pipe, tmp_path, config):
    from diffusers import Cosmos3OmniTransformer

    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 96}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    model = Cosmos3OmniTransformer(**sizes, action_gen=True, action_dim=4)
    source, output = tmp_path / "source", tmp_path / "out"
    model.save_pretrained(source, max_shard_size="300KB")
    assert pipe("convert", "--to", "sdnq", "--config", config, source, output).status == 0

    loaded = named_release("newest").package.load_sdnq_model(output, dtype=torch.float32)
    theirs, ours = dequantized(loaded), read_folder(output)
    assert "layers.1.mlp_moe_gen.up_proj.weight" in theirs and "proj_out.weight" not in theirs
    for name, tensor in model.state_dict().items():
        np.testing.assert_array_equal(ours.read(name), theirs.get(name, tensor.numpy()))

    listed = {each["name"]: each for each in json.loads(pipe("inspect", output, "--json").out)["tensors"]}
    assert listed.keys() == model.state_dict().keys()
    up = listed["layers.1.mlp_moe_gen.up_proj.weight"]
    assert (up["type"], up["shape"], up["bytes"]) == ("INT8_G64_T", [96, 64], 96 * 64 + 96 * 4)
    for folder in (source, output):
        outcome = pipe("run", folder, "-p", "a cat")
        assert outcome.status == 2 and "generating images is not supported" in outcome.err


def test_flags_that_do_not_go_together(pipe, tmp_path, config):
    source, output = write_random(tmp_path / "source"), tmp_path / "out"
    assert pipe("convert", "--to", "sdnq", "--config", config, source, output).status == 0
    for arguments, message in (
        (("convert", source, "--to", "sdnq"), "needs --config"),
        (("convert", source, "--config", config), "belongs to --to sdnq"),
        (("convert", source, "--to", "sdnq", "--config", config, "--type", "f16"), "not from f16"),
        (("convert", source, "--to", "sdnq", "--config", source / "config.json"), "not an SDNQ config"),
        (("convert", output, tmp_path / "out.gguf"), "runs as it is"),
        (("plan", f"{output}:Q8_0"), "takes no :Q8_0"),
    ):
        outcome = pipe(*arguments)
        assert outcome.status == 2 and message in outcome.err
