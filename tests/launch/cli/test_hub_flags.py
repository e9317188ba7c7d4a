"""--update and --offline, against a mock hub that holds random weights."""

import shutil
import subprocess
import sys

import pytest

from pipe.formats.locate import open_model, update_model
from tests.support.hub import mock_hub, prune
from tests.support.models.random_weights import random_moe

TOKENIZER = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))],
    "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256],
    "tokenizer.ggml.scores": [0.0] * 259,
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path / "cache"))
    with mock_hub(tmp_path / "hf", monkeypatch) as hub:
        yield hub


def test_update_fetches_the_model_and_its_draft_unless_they_cannot_run(pipe, hub, tmp_path):
    def publish(letter, layers, spoil=(b"", b"")):
        random_moe(path := tmp_path / f"{letter}.gguf", layers=layers, vocab=259, other_keys=TOKENIZER)
        hub.commit, hub.files["m-Q8_0.gguf"] = letter * 40, path.read_bytes().replace(*spoil, 1)
        return hub.files["m-Q8_0.gguf"]

    def cached():
        return {open_model(name).path.read_bytes() for name in ("org/big", "org/small")}

    old = publish("a", 1)
    assert cached() == {old}
    new = publish("b", 2)
    command = ("plan", "org/big", "-hfd", "org/small", "-c", 64)
    assert pipe(*command).status == 0
    assert cached() == {old}
    assert pipe(*command, "--update").status == 0
    assert cached() == {new}
    publish("c", 2, spoil=(b"blk.0.attn_q.", b"blk.0.attn_x."))
    assert pipe(*command, "--update").status == 2
    assert cached() == {new}
    assert "is on this machine" in pipe("plan", tmp_path / "a.gguf", "--update").err


@pytest.mark.parametrize("loses_refs", [False, True])
def test_the_copy_of_a_saved_plan_outlasts_an_update_and_a_prune(pipe, hub, tmp_path, loses_refs):
    random_moe(path := tmp_path / "m.gguf", layers=1, vocab=259, other_keys=TOKENIZER)
    hub.files["m-Q8_0.gguf"], plan = path.read_bytes(), tmp_path / "plan.json"
    assert pipe("plan", "org/repo", "-c", 64, "--save", plan).status == 0
    if loses_refs:
        shutil.rmtree(tmp_path / "hf/hub/models--org--repo/refs")
        assert pipe("plan", "--plan", plan).status == 0
    hub.push("b" * 40, **{"m-Q8_0.gguf": path.read_bytes() + bytes(32)})
    update_model("org/repo")
    prune()
    assert "a" * 40 in pipe("plan", "--plan", plan).out
    assert "b" * 40 in open_model("org/repo").path.parts


def test_offline_fetches_nothing(hub, tmp_path):
    random_moe(path := tmp_path / "m.gguf", layers=1)
    hub.files["m-Q8_0.gguf"] = path.read_bytes()
    command = [sys.executable, "-m", "launch", "inspect", "org/repo", "--offline"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, hub.sent) == (2, []) and "offline" in done.stderr.lower()
