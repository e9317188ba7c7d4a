"""What `pipe list` shows and `pipe rm` removes, in a cache that the hub's own client shares."""

import fcntl
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from pipe.errors import InputError
from pipe.formats.gguf.choice import Candidate
from pipe.formats.inventory import find_stored, stored_models
from pipe.formats.locate import open_model, update_model
from tests.support.hub import SHARDS, contents

Q4, Q8 = "m-Q4_K_M.gguf", "m-Q8_0.gguf"


def listed():
    return {model.name: model.bytes for model in stored_models()}


def remove(name):
    find_stored(name, stored_models()).remove()
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def files_in(folder):
    return [
        path
        for path in Path(folder).rglob("*")
        if path.is_file() and path.name != "CACHEDIR.TAG" and ".locks" not in path.parts
    ]


@pytest.mark.parametrize(
    ("stem", "quant"),
    [
        *(("Qwen3-30B-A3B-UD-Q4_K_XL", "UD-Q4_K_XL"), ("m.i1-IQ4_XS", "IQ4_XS"), ("m_q5_k_s", "Q5_K_S")),
        *(("m-NVFP4", "NVFP4"), ("m.F8_E4M3", "F8_E4M3"), ("m-Q2_0", "Q2_0")),
        *(("gpt-oss-20b-MXFP4", "MXFP4"), ("Q3_K_S/m", "Q3_K_S"), ("m-BF16", "BF16"), ("qwq1_b2-x", None)),
    ],
)
def test_the_type_in_a_files_name(stem, quant):
    assert Candidate.of(f"{stem}.gguf").quant == quant


def test_each_name_opens_its_model_offline_and_removes_it_alone(hub, monkeypatch):
    plain = contents("org/repo:Q8_0")
    hub.tags["v1"], hub.files["other-Q8_0.gguf"] = hub.commit, hub.files[Q8] + bytes(32)
    old = hub.files[Q4]
    expected = {
        "org/repo:UD-Q2_K_XL": contents("org/repo:Q2_K_XL"),
        "org/repo:Q8_0": plain,
        "org/repo:other-Q8_0.gguf": contents("org/repo:other-Q8_0.gguf"),
        "org/tagged@v1:Q4_K_M": contents("org/tagged@v1"),
        "org/repo:Q4_K_M": [old + bytes(64)],
        "org/repo@aaaaaaaaaa:Q4_K_M": contents("org/repo"),
    }
    hub.push("b" * 40, **{Q4: old + bytes(64)})
    update_model("org/repo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    while expected:
        assert listed() == {name: sum(map(len, shards)) for name, shards in expected.items()}
        assert {name: contents(name) for name in expected} == expected
        remove(expected.popitem()[0])
    assert files_in(constants.HF_HUB_CACHE) == []


def test_a_name_may_be_short_while_it_means_one_model(hub):
    contents("org/repo")
    for name in ("repo", "ORG/Repo", "repo:q4_k_m", "hf.co/org/repo:latest", "hf://org/repo:Q4_K_M"):
        assert find_stored(name, stored_models()).name == "org/repo:Q4_K_M"
    contents("org/repo:Q8_0")
    with pytest.raises(
        InputError, match=r"matches several models; name one of org/repo:Q4_K_M, org/repo:Q8_0$"
    ):
        find_stored("org/repo", stored_models())
    for name in ("rep", "", "*", "org", "org/repo:F16"):
        with pytest.raises(InputError, match="no such model"):
            find_stored(name, stored_models())


def test_what_another_program_fetched_stays_even_if_pipe_has_used_it(hub):
    theirs = [Path(hf_hub_download("org/repo", name)) for name in (Q8, SHARDS[0], "mmproj-Q4_K_M.gguf")]
    for quant in ("Q8_0", "Q2_K_XL", "Q4_K_M"):
        contents(f"org/repo:{quant}")
    assert [model.name for model in stored_models() if model.remove] == ["org/repo:Q4_K_M"]
    remove("org/repo:Q4_K_M")
    assert all(path.is_file() for path in theirs)
    assert hf_hub_download("org/repo", Q8, local_files_only=True) == str(theirs[0])
    hf_hub_download("org/repo", Q4)  # the same blob again, and this time not by pipe
    assert len(stored_models()) == 3 and not any(model.remove for model in stored_models())


def test_an_unfinished_download_is_removed_unless_it_is_under_way(hub):
    hub.cut_at = 5000
    hub.files[Q4] += bytes(1 << 16)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="broke off"):
        patch.setattr("pipe.formats.hub.gguf.FIRST_RANGE_BYTES", 2000)
        open_model("org/repo")
    (model,) = stored_models()
    assert (model.name, model.kind, model.bytes) == (f"org/repo:{Q4}", "unfinished", 5000)
    with model.files[0].open("rb") as file, pytest.raises(InputError, match="another process"):
        fcntl.flock(file, fcntl.LOCK_EX)
        model.remove()
    remove("repo:Q4_K_M")
    assert files_in(constants.HF_HUB_CACHE) == []


def test_a_users_file_stays_even_if_a_snapshot_links_to_it(hub, folder, cache, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    open_model("org/repo")
    (snapshot,) = Path(constants.HF_HUB_CACHE).glob("models--org--repo/snapshots/*")
    (own := tmp_path / "mine.jinja").write_text("mine")
    (snapshot / "chat_template.jinja").unlink(missing_ok=True)
    (snapshot / "chat_template.jinja").symlink_to(own)
    find_stored("org/repo", stored_models()).remove()
    assert own.read_text() == "mine" and not (snapshot / "model.safetensors").exists()


def test_a_checkpoint_and_its_conversions_go_one_by_one(hub, folder, cache):
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    for name in hub.files:
        hf_hub_download("org/unused", name)
    converted, local = open_model("Org/Repo").path, open_model(f"{folder}:f16").path
    sizes = {"Org/Repo:Q8_0": converted.stat().st_size, str(local): local.stat().st_size}
    assert listed() == {"Org/Repo": sum(map(len, hub.files.values()))} | sizes
    remove("org/repo")
    hub.requests.clear()
    assert (open_model("org/repo:Q8_0").path, hub.requests) == (converted, [])
    remove("org/repo")
    remove(str(local))
    assert files_in(cache) == [] and (folder / "model.safetensors").is_file()
    assert [repo.repo_id for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos] == ["org/unused"]
