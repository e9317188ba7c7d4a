import os
import subprocess
import sys
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import safetensors
from tokenizers import Tokenizer

from pipe.errors import InputError
from pipe.formats.cache import CONVERT_VERSION
from pipe.formats.io.files import cache_folder
from pipe.formats.io.reads import read_into
from pipe.formats.locate import open_model
from tests.support.hub import mock_hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def embedding_type(model):
    return open_model(model).tensors["token_embd.weight"].type.name


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Every name on it is the tiny folder."""
    with mock_hub(tmp_path / "hf", monkeypatch) as hub:
        hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        yield hub


def test_a_folder_stands_for_its_one_gguf_model(write_gguf, tmp_path):
    with pytest.raises(InputError, match=r"holds no \.gguf or \.safetensors"):
        open_model(tmp_path)
    shards = write_gguf(split_max_tensors=2)
    write_gguf("mmproj-model.gguf")
    assert open_model(tmp_path).shards == tuple(shards)
    write_gguf("other.gguf")
    with pytest.raises(InputError, match=f"name one of {shards[0].name}, other.gguf"):
        open_model(tmp_path)
    with pytest.raises(InputError, match="only folders and hub models take a :QUANT"):
        open_model(f"{shards[0]}:Q4_0")


def test_quants_are_found_one_level_down(write_gguf, tmp_path):
    (tmp_path / "Q8_0").mkdir()
    shards = write_gguf("Q8_0/m-Q8_0.gguf", split_max_tensors=2)
    assert open_model(tmp_path).shards == tuple(shards)
    (small,) = write_gguf("m-Q2_K.gguf")
    with pytest.raises(InputError, match=f"name one of Q8_0/{shards[0].name}, m-Q2_K.gguf"):
        open_model(tmp_path)
    assert [open_model(f"{tmp_path}:{quant}").path for quant in ("q2_k", "Q8_0")] == [small, shards[0]]
    shards[0].unlink()
    with pytest.raises(InputError, match="missing 1 of 2 shards"):
        open_model(f"{tmp_path}:Q8_0")


@pytest.mark.parametrize(
    "name", ["models/x.gguf", "a/x.GGUF:f16", "./a/b", "a/b/c", "word", "~nobody9/x", Path("a/b")]
)
def test_a_mistyped_path_does_not_go_to_the_hub(hub, name):
    with pytest.raises(InputError, match="no such file"):
        open_model(name)
    assert hub.sent == []


def test_a_folder_converts_once_and_again_when_it_changes(folder, cache, edit_json, capsys):
    first = open_model(folder)
    assert "to Q8_0" in capsys.readouterr().err
    assert first.integer("pipe.convert.version") == CONVERT_VERSION
    assert open_model(folder / "model.safetensors").path == first.path
    assert capsys.readouterr().err == ""

    edit_json(folder / "config.json", rope_theta=77)
    second = open_model(folder)
    assert second.real("llama.rope.freq_base") == 77
    assert list(cache.rglob("*.gguf")) == [second.path]

    os.truncate(second.path, 100)
    assert [embedding_type(f"{folder}{suffix}") for suffix in ("", ":F16", ":q4_0")] == [
        "Q8_0",
        "F16",
        "Q4_0",
    ]
    with pytest.raises(InputError, match="cannot convert to 'Q4_K_M'"):
        open_model(f"{folder}:Q4_K_M")


def test_processes_that_start_together_convert_once(folder):
    command = [
        sys.executable,
        "-c",
        f"from pipe.formats.locate import open_model; open_model({str(folder)!r})",
    ]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    logs = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert logs.count("to Q8_0") == 1


def test_the_cache_follows_the_environment(cache, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == cache
    monkeypatch.delenv("PIPE_CACHE")
    assert cache_folder() == tmp_path / "xdg/pipe"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == tmp_path / ".cache/pipe"


def test_a_converted_hub_model_opens_without_heavy_imports(hub):
    hub.files["generation_config.json"] = None  # listed, but absent
    assert embedding_type("org/tiny:f16") == "F16"
    script = "import sys, pipe.formats.locate as it; it.open_model('Org/Tiny:F16'); print(*sys.modules)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    modules = subprocess.check_output([sys.executable, "-c", script], text=True, env=offline).split()
    assert not {"huggingface_hub.utils", "torch", "gguf", "transformers", "socket"} & set(modules)


def test_the_hub_cache_serves_offline(hub):
    assert embedding_type("org/tiny:f16") == "F16"
    hub.status = 503
    assert embedding_type("org/tiny") == "Q8_0"


def test_a_repository_with_both_formats_converts_only_what_it_lacks(hub, write_gguf):
    hub.files["tiny-f16.gguf"] = write_gguf()[0].read_bytes()
    assert open_model("org/tiny:F16").path.name == "tiny-f16.gguf"
    assert embedding_type("org/tiny") == "Q8_0"


@pytest.mark.parametrize(
    ("state", "removed", "cause"),
    [
        ({"token": "hf_x"}, None, "gated.*HF_TOKEN"),
        ({"status": 404}, None, "no such hub repository"),
        ({"status": 503}, None, "the hub answers 503 Service Unavailable"),
        ({}, "model.safetensors", "has no model.safetensors"),
        ({}, "tokenizer.json", "no tokenizer.json"),
        ({"cut_at": 50_000}, None, "run this again to resume"),
    ],
)
def test_hub_failures_are_explained(hub, cache, state, removed, cause):
    vars(hub).update(state)
    hub.files.pop(removed, None)
    with pytest.raises(InputError, match=cause):
        open_model("org/tiny")
    assert list(cache.rglob("tiny")) == []


def test_an_unsupported_hub_model_is_refused_before_its_weights(hub):
    hub.files["config.json"] = hub.files["config.json"].replace(b"LlamaForCausalLM", b"BertModel")
    with pytest.raises(InputError, match="BertModel"):
        open_model("org/tiny")
    assert hub.downloaded == {"config.json"}


def test_a_bad_tokenizer_is_refused_before_the_weights(hub):
    hub.files["tokenizer.json"] = hub.files["tokenizer.json"].replace(b'"BPE"', b'"WordPiece"')
    with pytest.raises(InputError, match="not a valid tokenizer"):
        open_model("org/tiny")
    assert "model.safetensors" not in hub.downloaded


def test_a_real_model_from_the_hub():
    model = open_model(f"{SMOL}:Q8_0")
    tokenizer = Tokenizer.from_file(huggingface_hub.hf_hub_download(SMOL, "tokenizer.json"))
    assert {
        text: n for n, text in enumerate(model.metadata["tokenizer.ggml.tokens"])
    } == tokenizer.get_vocab()
    assert model.text("tokenizer.ggml.pre") == "smollm"
    assert model.integer("tokenizer.ggml.eos_token_id") == tokenizer.token_to_id("<|im_end|>")
    assert "<|im_start|>" in model.text("tokenizer.chat_template")

    with safetensors.safe_open(huggingface_hub.hf_hub_download(SMOL, "model.safetensors"), "pt") as weights:
        original = weights.get_tensor("model.layers.29.mlp.down_proj.weight").float().numpy()
    expected = gguf.quantize(original, gguf.GGMLQuantizationType.Q8_0)
    stored = np.empty_like(expected)
    read_into(model.tensors["blk.29.ffn_down.weight"], stored)
    np.testing.assert_array_equal(stored, expected)
