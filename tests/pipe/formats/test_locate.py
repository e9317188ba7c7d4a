import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest
import safetensors
from huggingface_hub import errors
from tokenizers import Tokenizer

from pipe.errors import InputError
from pipe.formats.cache import CONVERT_VERSION, cache_folder
from pipe.formats.locate import open_model
from pipe.formats.reads import read_into

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def embedding_type(model):
    return open_model(model).tensors["token_embd.weight"].type.name


def http_error(kind, status):
    return kind("refused", response=SimpleNamespace(status_code=status, headers={}, request=None))


@pytest.fixture
def hub(folder, monkeypatch):
    """A mock hub on which every name is the tiny folder."""
    hub = SimpleNamespace(
        error=None, cached=False, downloads=[], listed=[path.name for path in folder.iterdir()]
    )

    def model_info(repo, **options):
        if hub.error:
            raise hub.error
        return SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=name) for name in hub.listed])

    def download(repo, name, revision, local_files_only):
        hub.downloads.append(name)
        if local_files_only and not (hub.cached and (folder / name).exists()):
            raise errors.LocalEntryNotFoundError("not cached")
        if not (folder / name).exists():
            raise http_error(errors.RemoteEntryNotFoundError, 404)
        return str(folder / name)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return hub


def test_a_folder_stands_for_its_one_gguf_model(write_gguf, tmp_path):
    with pytest.raises(InputError, match=r"holds no \.gguf or \.safetensors"):
        open_model(tmp_path)
    shards = write_gguf(split_max_tensors=2)
    write_gguf("mmproj-model.gguf")
    assert open_model(tmp_path).shards == tuple(shards)
    write_gguf("other.gguf")
    with pytest.raises(InputError, match=f"name one of {shards[0].name}, other.gguf"):
        open_model(tmp_path)
    with pytest.raises(InputError, match="only safetensors models take a :QUANT"):
        open_model(f"{shards[0]}:Q4_0")


@pytest.mark.parametrize(
    "name", ["models/x.gguf", "a/x.GGUF:f16", "./a/b", "a/b/c", "word", "~nobody9/x", Path("a/b")]
)
def test_a_mistyped_path_does_not_go_to_the_hub(hub, name):
    with pytest.raises(InputError, match="no such file"):
        open_model(name)
    assert hub.downloads == []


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
    hub.listed.append("generation_config.json")  # listed, but absent
    assert embedding_type("org/tiny:f16") == "F16"
    script = "import sys, pipe.formats.locate as it; it.open_model('Org/Tiny:F16'); print(*sys.modules)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    modules = subprocess.check_output([sys.executable, "-c", script], text=True, env=offline).split()
    assert not {"huggingface_hub", "torch", "gguf", "transformers", "socket"} & set(modules)


def test_the_hub_cache_serves_offline(hub):
    hub.error, hub.cached = errors.OfflineModeIsEnabled(), True
    assert embedding_type("org/tiny") == "Q8_0"


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"error": http_error(errors.GatedRepoError, 403)}, "gated.*HF_TOKEN"),
        ({"error": http_error(errors.RepositoryNotFoundError, 401)}, "no such hub repository"),
        ({"error": ConnectionError()}, "hub cannot be reached"),
        ({"listed": ["model-Q4_K_M.gguf"]}, "holds GGUF files; download one"),
        ({"listed": ["config.json", "pytorch_model.bin"]}, "has no model.safetensors"),
        ({"listed": ["config.json", "model.safetensors"]}, "no tokenizer.json"),
    ],
)
def test_hub_failures_are_explained(hub, cache, state, cause):
    vars(hub).update(state)
    with pytest.raises(InputError, match=cause):
        open_model("org/tiny")
    assert list(cache.rglob("tiny")) == []


def test_an_unsupported_hub_model_is_refused_before_its_weights(hub, folder, edit_json):
    edit_json(folder / "config.json", architectures=["BertModel"])
    with pytest.raises(InputError, match="BertModel"):
        open_model("org/tiny")
    assert hub.downloads == ["config.json"]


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
