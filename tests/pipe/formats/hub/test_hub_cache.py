"""Which copy of a hub model runs, and that the hub's own client keeps and finds it."""

import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from actors.protocol import SupervisorConfig
from pipe.errors import InputError
from pipe.formats.locate import open_model, pinned_name, update_model
from tests.support.hub import SHARDS, contents, prune
from tests.support.models.sdnq_models import convert

A, B, C = (letter * 40 for letter in "abc")
Q4, Q8 = "m-Q4_K_M.gguf", "m-Q8_0.gguf"


@pytest.fixture
def changed(write_gguf):
    return write_gguf("changed.gguf", count=5)[0].read_bytes()


@pytest.fixture
def safetensors_hub(hub, folder):
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return hub


def found_offline(name, revision=None):
    return Path(hf_hub_download("org/repo", name, revision=revision, local_files_only=True)).read_bytes()


def fetch_without_refs(hub, *names):
    """By commit, as earlier releases did."""
    for name in names:
        hf_hub_download("org/repo", name, revision=hub.commit)
    snapshot = Path(constants.HF_HUB_CACHE, "models--org--repo/snapshots", hub.commit)
    os.utime(snapshot, (len(hub.earlier),) * 2)  # the file system's clock is coarse


def push_rope_base(hub, commit, base):
    hub.push(
        commit,
        **{"config.json": b'{"rope_theta": %d, ' % base + hub.earlier.get(A, hub.files)["config.json"][1:]},
    )


def rope_base(model):
    return open_model(model).real("llama.rope.freq_base")


def test_a_restart_runs_the_same_copy_and_asks_nothing(hub, changed):
    q4 = hub.files.pop(Q4)
    names = ("org/repo", "org/repo:q2_k_xl", f"org/repo:{SHARDS[1]}")
    before = list(map(contents, names))
    hub.push(B, **{Q4: q4, Q8: changed, SHARDS[0]: None})
    assert contents("org/repo:Q4_K_M") == [q4]  # which would now be the default
    prune()
    hub.requests.clear()
    assert list(map(contents, names)) == before
    assert not hub.requests


def test_another_cached_type_does_not_become_the_default(hub):
    hf_hub_download("org/repo", Q8)
    open_model("org/repo:Q2_K_XL")
    assert contents("org/repo") == [hub.files[Q4]]


def test_a_deleted_copy_is_not_replaced_by_another_type(hub):
    open_model("org/repo:Q8_0")
    open_model("org/repo").path.resolve().unlink()
    hub.status = 503
    with pytest.raises(InputError, match=f"{Q4} is not cached"):
        open_model("org/repo")


def test_quants_of_different_commits_outlast_a_prune_and_the_client_finds_both(hub, changed):
    open_model("org/repo:Q4_K_M")
    hub.push(B, **{Q8: changed})
    open_model("org/repo:Q8_0")
    prune()
    assert [found_offline(Q4), found_offline(Q8)] == [hub.files[Q4], changed]


def test_what_the_client_fetched_is_not_orphaned_by_a_newer_commit(hub, changed):
    hf_hub_download("org/repo", Q4)
    hub.push(B, **{Q4: changed})
    open_model("org/repo:Q8_0")
    prune()
    assert found_offline(Q4, A) == hub.earlier[A][Q4]
    assert hf_hub_download("org/repo", Q4).endswith(f"{B}/{Q4}") and found_offline(Q4) == changed


@pytest.mark.parametrize("revision", [A, A[:7], "v1", "refs/pr/1"])
def test_a_pinned_revision_is_kept_apart_from_the_branch(hub, changed, revision):
    hub.tags = {"v1": A, "refs/pr/1": A}
    hub.push(B, **{Q4: changed})
    expected = {f"org/repo@{revision}": [hub.earlier[A][Q4]], "org/repo": [changed]}
    assert {name: contents(name) for name in expected} == expected
    prune()
    hub.requests.clear()
    assert {name: contents(name) for name in expected} == expected
    assert [found_offline(Q4, revision), found_offline(Q4)] == [hub.earlier[A][Q4], changed]
    assert not hub.requests


def test_an_unknown_revision_is_named(hub):
    open_model("org/repo")
    with pytest.raises(InputError, match="no branch, tag or commit 'v9'"):
        open_model("org/repo@v9")


def test_a_cache_without_refs_is_used_and_repaired(hub, changed):
    del hub.files[Q4]
    fetch_without_refs(hub, Q8)
    hub.push(B, **{Q8: changed})
    fetch_without_refs(hub, Q8)
    hub.push(C, **{Q4: changed, Q8: None})
    fetch_without_refs(hub, *SHARDS)
    hub.requests.clear()
    assert contents("org/repo:Q2_K_XL") == [hub.files[name] for name in SHARDS]
    prune()
    assert open_model("org/repo").path.parts[-2:] == (B, Q8)
    assert found_offline(SHARDS[0]) == hub.files[SHARDS[0]]
    assert not hub.requests
    assert not list(Path(constants.HF_HUB_CACHE).glob(f"*/snapshots/{A}"))  # which B had replaced


def test_an_update_keeps_the_type_and_a_failed_one_the_older_copy(hub, changed):
    def refuse(header):
        raise InputError("unsupported")

    q4 = hub.files.pop(Q4)
    old = open_model("org/repo").path
    hub.push(B, **{Q4: q4, Q8: changed})
    with pytest.raises(InputError, match="unsupported"):
        update_model("org/repo", refuse)
    hub.damages = True
    with pytest.raises(InputError, match="damaged"):
        update_model("org/repo")
    hub.damages, hub.status = False, 503
    with pytest.raises(InputError, match="cannot be updated, and the hub answers 503"):
        update_model("org/repo")
    assert open_model("org/repo").path == old
    hub.status = 200
    update_model("org/repo")
    assert contents("org/repo") == [changed] == [found_offline(Q8)]
    prune()
    assert not old.exists()


def test_a_path_cannot_be_updated(write_gguf):
    with pytest.raises(InputError, match="only a hub model can be updated"):
        update_model(str(write_gguf()[0]))


def test_safetensors_change_only_on_request_and_outlast_a_prune(safetensors_hub, cache):
    hub = safetensors_hub
    assert rope_base("org/repo") == 10000
    push_rope_base(hub, B, 77)
    assert rope_base(f"org/repo@{A}") == rope_base("org/repo:f16") == rope_base("org/repo") == 10000
    assert len(list(cache.rglob("Q8_0*.gguf"))) == 1
    update_model("org/repo")
    prune()
    assert found_offline("config.json") == hub.files["config.json"]
    hub.requests.clear()
    names = ("org/repo", f"org/repo@{A}", "org/repo:f16")
    assert list(map(rope_base, names)) == [77, 10000, 10000]
    shutil.rmtree(cache)
    assert list(map(rope_base, names)) == [77, 10000, 77]
    assert not hub.requests


def test_a_conversion_does_not_displace_the_gguf_default(hub, folder):
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {Q4: hub.files[Q4]}
    first = open_model("org/repo").path
    assert "pipe.convert.version" in open_model("org/repo:Q8_0").metadata
    assert open_model("org/repo").path == first


def test_safetensors_without_refs_are_repaired_beside_their_conversion(safetensors_hub, folder, cache):
    hub = safetensors_hub
    fetch_without_refs(hub, *hub.files)
    (cache / "hub/org/repo").mkdir(parents=True)
    shutil.copy(open_model(folder).path, cache / "hub/org/repo/Q8_0-v1.gguf")
    hub.requests.clear()
    assert pinned_name("org/repo", open_model("org/repo")) == f"hf://org/repo@{A}:Q8_0"
    prune()
    assert found_offline("model.safetensors") == hub.files["model.safetensors"]
    assert not hub.requests


def test_what_another_program_left_out_is_fetched_from_its_commit(safetensors_hub):
    hub = safetensors_hub
    hub.files["chat_template.jinja"] = b"first"
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        hf_hub_download("org/repo", name)
    hub.push(B, **{"chat_template.jinja": b"second"})
    assert open_model("org/repo").text("tokenizer.chat_template") == "first"


@pytest.mark.parametrize("kind", ["gguf", "safetensors", "sdnq"])
def test_other_nodes_get_the_commit_and_file_of_this_one(hub, kind, folder, changed, tmp_path, monkeypatch):
    if kind == "gguf":
        del hub.files[Q4]
    else:
        source = convert(folder, tmp_path / "sdnq") if kind == "sdnq" else folder
        hub.files = {path.name: path.read_bytes() for path in source.iterdir()}
    expected = contents("org/repo")
    hub.push(B, **dict.fromkeys([Q4, *hub.files], changed))
    hub.requests.clear()
    name = pinned_name("org/repo", open_model("org/repo"))
    assert not hub.requests
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other node"))
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path / "its cache"))
    assert contents(name) == expected
    prune()
    hub.requests.clear()
    assert contents(name) == expected
    assert not hub.requests


def test_other_nodes_are_offline_too(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert SupervisorConfig.from_this_process("head:6379").everywhere == {"HF_HUB_OFFLINE": "1"}
