"""Small GGUF files and safetensors folders with random weights, written by the formats' own packages."""

import json

import gguf
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.support.hub import SHARDS, mock_hub


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def write_gguf(tmp_path):
    """Returns the files written. By default they hold three float32 tensors."""

    def write(name="model.gguf", fill=None, count=3, **options):
        writer = gguf.GGUFWriter(tmp_path / name, "llama", **options)
        if fill:
            fill(writer)
        for number in range(count):
            writer.add_tensor(f"tensor{number}", np.arange(64, dtype="f4").reshape(2, 32) + number)
        paths = writer.format_shard_names(tmp_path / name)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return paths

    return write


@pytest.fixture
def hub(tmp_path, monkeypatch, write_gguf):
    """A mock hub with two whole models, a split one and a vision projector."""
    with mock_hub(tmp_path / "hf", monkeypatch) as hub:
        for number, name in enumerate(("m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-Q4_K_M.gguf")):
            hub.files[name] = write_gguf(name, count=20 + number)[0].read_bytes()
        shards = write_gguf("split.gguf", split_max_tensors=1)
        hub.files |= {name: path.read_bytes() for name, path in zip(SHARDS, shards, strict=True)}
        yield hub


@pytest.fixture
def edit_json():
    def edit(path, **changes):
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))

    return edit


@pytest.fixture
def folder(tmp_path, edit_json):
    """A one-layer Llama with a byte-level tokenizer."""
    folder = tmp_path / "tiny"
    folder.mkdir()
    edit_json(
        folder / "config.json",
        architectures=["LlamaForCausalLM"],
        hidden_size=64,
        intermediate_size=48,
        num_attention_heads=4,
        num_hidden_layers=1,
        vocab_size=400,
        tie_word_embeddings=True,
    )
    shapes = {
        "embed_tokens": (400, 64),
        "norm": (64,),
        "layers.0.input_layernorm": (64,),
        "layers.0.post_attention_layernorm": (64,),
        **{f"layers.0.self_attn.{part}_proj": (64, 64) for part in "qkvo"},
        "layers.0.mlp.gate_proj": (48, 64),
        "layers.0.mlp.up_proj": (48, 64),
        "layers.0.mlp.down_proj": (64, 48),
    }
    random = np.random.default_rng(0)
    weights = {f"model.{name}.weight": random.standard_normal(shape, "f4") for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=270,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["the quick brown fox jumps over the lazy dog"], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token={"content": "</s>"})
    return folder
