"""A preview describes the model that opening it would give, and leaves nothing behind."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from pipe.errors import InputError
from pipe.formats.checkpoint import Preview
from pipe.formats.conversion import download
from pipe.formats.locate import open_model
from pipe.formats.preview import preview_model
from tests.support.models.sdnq_models import convert


def described(checkpoint):
    tensors = [(each.name, each.type.name, each.shape, each.offset) for each in checkpoint.tensors.values()]
    return tensors, sorted(checkpoint.metadata)


def put_on(hub, folder):
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", ["shards", "safetensors", "sdnq", "folder"])
def test_it_is_the_model_and_takes_no_weights(hub, folder, cache, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(download, "_FIRST_RANGE_BYTES", 100)
    name = {"shards": "org/repo:Q2_K_XL", "safetensors": "org/repo:Q4_0", "folder": f"{folder}:Q4_0"}.get(
        kind, "org/repo"
    )
    if kind != "shards":
        put_on(hub, convert(folder, tmp_path / "sdnq", weights_dtype="int8") if kind == "sdnq" else folder)
    preview = preview_model(name)
    assert isinstance(preview, Preview) and not cache.exists() and not Path(constants.HF_HUB_CACHE).exists()
    assert sum(size for file, _, size in hub.sent if file.endswith(".safetensors")) < 4096
    assert described(preview) == described(open_model(name))
    hub.push("b" * 40, **dict.fromkeys(hub.files, b""))
    assert described(preview) == described(open_model(preview.name))
    hub.requests.clear()
    assert described(preview_model(name)) == described(preview)
    assert hub.requests == []


def test_a_refusal_names_the_repository(hub, folder):
    put_on(hub, folder)
    hub.files["config.json"] = json.dumps(
        json.loads(hub.files["config.json"]) | {"hidden_size": 128}
    ).encode()
    with pytest.raises(InputError, match=r"^org/repo/model.safetensors: .*config.json implies"):
        preview_model("org/repo")
