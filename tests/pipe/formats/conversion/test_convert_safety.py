"""Bad checkpoints are refused by name, and no failure leaves a file behind."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from pipe.errors import InputError
from pipe.formats.conversion.convert import convert
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.io import atomic as output_module
from pipe.formats.safetensors import index_safetensors
from tests.support.skips import skip_on_this_machine


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


def edit_weights(folder, changes):
    weights = safetensors.numpy.load_file(folder / "model.safetensors") | changes
    kept = {name: values for name, values in weights.items() if values is not None}
    safetensors.numpy.save_file(kept, folder / "model.safetensors")


BAD_CONFIGS = {
    "'GPT2LMHeadModel'; supported: LlamaForCausalLM": {"architectures": ["GPT2LMHeadModel"]},
    "sliding_window": {"architectures": ["MistralForCausalLM"]},
    "hidden_act 'gelu'": {"hidden_act": "gelu"},
    "already quantized": {"quantization_config": {"quant_method": "awq"}},
    "rope scaling 'dynamic'": {"rope_scaling": {"type": "dynamic", "factor": 2}},
    "beta_fast should be above zero": {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 0}},
    "partial_rotary_factor": {"partial_rotary_factor": 0.5},
    "hidden_size should be an integer": {"hidden_size": "64"},
    "hidden_size is missing": {"hidden_size": None},
    "num_hidden_layers should be from 1 to": {"num_hidden_layers": 10**9},
    "rope_theta should be a finite number": {"rope_theta": 10**400},
    "config.json implies": {"intermediate_size": 32},
    "lm_head.weight is missing": {"tie_word_embeddings": False},
}
BAD_WEIGHTS = {
    "model.norm.weight is missing": {"model.norm.weight": None},
    "no place for the tensor 'extra'": {"extra": np.zeros(1, "f4")},
    "is I8": {"model.norm.weight": np.zeros(64, "i1")},
    "output_norm.weight hold the value nan": {"model.norm.weight": np.full(64, np.nan, "f4")},
    "cannot be stored as F16": {"model.layers.0.mlp.down_proj.weight": np.full((64, 48), 1e5, "f4")},
}


@pytest.mark.parametrize("cause", [*BAD_CONFIGS, *BAD_WEIGHTS])
def test_a_bad_checkpoint_is_refused_and_leaves_nothing(folder, output, edit_json, cause):
    edit_json(folder / "config.json", **BAD_CONFIGS.get(cause, {}))
    edit_weights(folder, BAD_WEIGHTS.get(cause, {}))
    with pytest.raises(InputError, match=cause):
        convert(folder, output)
    assert list(output.parent.iterdir()) == []


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_failed_downloads_are_named(folder, output, name):
    original = (folder / name).read_bytes()
    cases = {b"version https://git-lfs.github.com/spec/v1\n": "Git LFS pointer", b"": "file is empty"}
    cases[original[:-10]] = "not valid JSON|truncated: 10 of"
    for content, cause in cases.items():
        (folder / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}: .*({cause})"):
            convert(folder, output)


def test_an_index_names_only_shards_beside_it(folder, edit_json):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    for shard, cause in [("b.safetensors", "no such file"), ("../tiny/a.safetensors", "in this folder")]:
        edit_json(folder / "model.safetensors.index.json", weight_map={"x": "a.safetensors", "y": shard})
        with pytest.raises(InputError, match=cause):
            index_safetensors(folder)


def test_mutated_safetensors_headers_open_soundly_or_raise_input_error(tmp_path):
    original = safetensors.numpy.save({"a": np.zeros((2, 3), "f4"), "b": np.zeros(4, "f2")})
    dice, refused = random.Random(0), 0
    for _ in range(1000):
        mutated = bytearray(original)
        mutated[dice.randrange(len(original) - 32)] = dice.choice(b'0123456789-.e"[]{},: \xff\0')
        (tmp_path / "model.safetensors").write_bytes(mutated)
        try:
            tensors = index_safetensors(tmp_path).values()
        except InputError:
            refused += 1
        else:
            assert all(tensor.offset + tensor.nbytes <= len(original) for tensor in tensors)
    assert 0 < refused < 1000


def test_odd_settings_convert_or_raise_input_error(folder, output):
    keys = {
        "config.json": "architectures head_dim rope_scaling rope_theta eos_token_id vocab_size",
        "tokenizer_config.json": "bos_token add_bos_token chat_template added_tokens_decoder",
        "generation_config.json": "temperature top_k",
        "added_tokens.json": "word",
    }
    odd = [None, -1, 0, 1e300, 10**30, True, "\ud800", [], [[]], {"type": "yarn"}, {"1": {}}, {"content": []}]
    refused = 0
    for name, listed in keys.items():
        original = (folder / name).read_text() if (folder / name).exists() else "{}"
        for key, value in ((key, value) for key in listed.split() for value in odd):
            (folder / name).write_text(json.dumps(json.loads(original) | {key: value}))
            try:
                convert(folder, output, "f32")
            except InputError:
                refused += 1
            else:
                assert len(open_gguf(output).tensors) == 11
        (folder / name).write_text(original)
    assert refused > 100


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_converts_to_the_same_bytes(folder, output, encoding):
    convert(folder, output)
    clean = output.read_bytes()
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    output.write_bytes(b"")
    convert(folder, output)
    assert output.read_bytes() == clean


def test_whole_numbers_may_have_a_point(folder, output, edit_json):
    edit_json(folder / "config.json", max_position_embeddings=512.0)
    convert(folder, output)
    assert open_gguf(output).integer("llama.context_length") == 512


def test_inputs_are_never_overwritten(folder, output):
    output.symlink_to(folder / "model.safetensors")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for target in (*before, output):
        with pytest.raises(InputError, match="will not be overwritten"):
            convert(folder, target)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_full_disk_is_refused(folder, output, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"not enough disk space.* 1,000 are free"):
        convert(folder, output)


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_failure_keeps_the_earlier_output(folder, output, monkeypatch, unnamed):
    if not unnamed:
        monkeypatch.setattr(output_module, "_open_unnamed", lambda folder: None)
    convert(folder, output)
    earlier = output.read_bytes()
    edit_weights(folder, {"model.norm.weight": np.full(64, np.inf, "f4")})
    with pytest.raises(InputError, match="inf"):
        convert(folder, output)
    assert (list(output.parent.iterdir()), output.read_bytes()) == ([output], earlier)


@pytest.mark.parametrize("unnamed", [True, False])
def test_kill_9_leaves_no_output(folder, output, unnamed):
    script = f"""
import os, pathlib
from pipe.formats.io import atomic
if not {unnamed}:
    atomic._open_unnamed = lambda folder: None
with atomic.atomic_output(pathlib.Path({str(output)!r}), 1) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""
    if unnamed:
        try:
            os.close(os.open(output.parent, os.O_TMPFILE | os.O_WRONLY))
        except OSError:
            skip_on_this_machine("its file system has no O_TMPFILE")
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert [path.suffix for path in output.parent.iterdir()] == ([] if unnamed else [".partial"])
    convert(folder, output)
    assert list(output.parent.iterdir()) == [output]


def test_memory_stays_far_below_one_tensor(folder, output, edit_json):
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "config.json", vocab_size=100_000)
    embedding = np.ones((100_000, 64), "f4")
    edit_weights(folder, {"model.embed_tokens.weight": embedding})
    tracemalloc.start()
    try:
        convert(folder, output)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < embedding.nbytes / 5
