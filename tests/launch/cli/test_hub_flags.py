"""pull, list, rm, plan, --update and --offline, against a mock hub that holds random weights."""

import json
import shutil
import subprocess
import sys

import pytest

from pipe.formats.locate import open_model, update_model
from tests.support.hub import mock_hub, prune
from tests.support.models.random_weights import BYTE_TOKENIZER, random_moe


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path / "cache"))
    with mock_hub(tmp_path / "hf", monkeypatch) as hub:
        yield hub


def test_update_fetches_the_model_and_its_draft_unless_they_cannot_run(pipe, hub, tmp_path):
    def publish(letter, layers, spoil=(b"", b"")):
        random_moe(path := tmp_path / f"{letter}.gguf", layers=layers, vocab=259, other_keys=BYTE_TOKENIZER)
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
    random_moe(path := tmp_path / "m.gguf", layers=1, vocab=259, other_keys=BYTE_TOKENIZER)
    hub.files["m-Q8_0.gguf"], plan = path.read_bytes(), tmp_path / "plan.json"
    assert pipe("pull", "org/repo").status == 0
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


def test_pull_list_and_rm(pipe, hub, tmp_path):
    random_moe(path := tmp_path / "m.gguf", layers=1, vocab=259, other_keys=BYTE_TOKENIZER)
    hub.files = {"m-Q8_0.gguf": path.read_bytes(), "m-Q4_0.gguf": path.read_bytes() + bytes(32)}
    assert (pipe("list").out, pipe("pull", "org/repo").status, pipe("pull", "org/repo:q4_0").status) == (
        "",
        0,
        0,
    )
    hub.push("b" * 40, **{"m-Q8_0.gguf": path.read_bytes() + bytes(64)})
    assert "org/repo@aaaaaaaaaa:Q8_0" in pipe("pull", "org/repo").err
    names = [line.split()[0] for line in pipe("list").out.splitlines()[1:]]
    assert names == ["org/repo:Q4_0", "org/repo:Q8_0", "org/repo@aaaaaaaaaa:Q8_0"]
    refused = pipe("rm", names[0], "org/repo")
    assert refused.status == 2 and f"name one of {', '.join(names)}" in refused.err
    assert pipe("rm", *names[1:]).status == 0
    (left,) = json.loads(pipe("list", "--json").out)["models"]
    assert (left["name"], left["bytes"], left["removable"]) == (names[0], len(hub.files["m-Q4_0.gguf"]), True)
    assert "not a path" in pipe("pull", path).err


def test_plan_compares_the_quants_by_their_headers_and_its_saved_plan_fetches_one(pipe, hub, tmp_path):
    for quant, layers in (("Q8_0", 4), ("Q4_K_M", 2)):
        random_moe(path := tmp_path / "m.gguf", layers=layers, vocab=259, other_keys=BYTE_TOKENIZER)
        hub.files[f"m-{quant}.gguf"] = path.read_bytes()
    hub.files["m-Q2_K.gguf"] = path.read_bytes().replace(b"blk.0.attn_q.", b"blk.0.attn_x.")
    command = ("plan", "org/repo", "-hfd", "org/small:Q8_0", "-c", 64, "--expert-cache", "500KiB")
    plan = json.loads(pipe(*command, "--json").out)
    broken, small, large = plan["quants"]
    assert (small["name"], large["name"], broken["estimate"]) == ("Q4_K_M", "Q8_0", None)
    assert "attn_q" in broken["refusal"] and small["estimate"] == plan["estimate"]
    assert (
        0 < small["experts"]["disk"] < large["experts"]["disk"] == pytest.approx(1 - large["experts"]["ram"])
    )
    assert [line.split()[0] for line in pipe(*command).out.splitlines()[:5]] == [
        "quant",
        "Q2_K",
        "Q4_K_M",
        "Q8_0",
        "Q2_K:",
    ]
    assert "quants" not in json.loads(
        pipe("plan", "org/repo:Q8_0", "--json", "--save", tmp_path / "plan").out
    )
    assert max(start + size for _, start, size in hub.sent) <= 1 << 16
    assert not (tmp_path / "hf/hub").exists()
    assert pipe("run", "--plan", tmp_path / "plan", "--raw", "-p", "a", "-n", 1).status == 0
    hub.status = 503
    assert pipe("plan", "org/repo@" + hub.commit).status == 0
