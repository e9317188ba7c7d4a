"""GGUF repositories, through the real hub client and a mock hub."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from launch.cli.parser import parse_arguments
from launch.frontend.planning import _name_for_other_nodes, open_or_default
from pipe.errors import InputError
from pipe.formats.gguf.choice import gguf_candidates, only_one
from pipe.formats.hub import failures, gguf, ranges
from pipe.formats.hub.choice import choose
from pipe.formats.locate import open_model
from pipe.formats.sources import HubRepo, parse_source
from pipe.planning.runnable import check_runnable
from pipe.settings.sampling import SamplingParams
from tests.support.hub import SHARDS, contents
from tests.support.models.expert_layouts import write_layouts
from tests.support.models.tiny import write_tiny
from tests.support.pipelines import answer, start

NAMES = [
    *("m-BF16.gguf", "m.f16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-IQ4_XS.gguf", "m_q5_k_s.gguf"),
    *("m-Q6_K-imat.gguf", "Q3_K_S/m.gguf", "m-Q8_0.gguf", "m-base-Q8_0.gguf", *SHARDS),
    *("mmproj-F32.gguf", "m-MMPROJ-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf", "imatrix_unsloth.gguf", "README.md"),
]


@pytest.fixture(scope="module")
def runnable(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"), hidden=4096).read_bytes()


@pytest.fixture
def pauses(monkeypatch):
    """Those that would have been slept, 700 s after the start of the clock."""
    monkeypatch.setattr(failures, "time", SimpleNamespace(sleep=(slept := []).append, time=lambda: 700))
    return slept


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("F16", "m.f16.gguf"),
        ("Q5_K_S", "m_q5_k_s.gguf"),
        ("Q6_K", "m-Q6_K-imat.gguf"),
        ("Q3_K_S", "Q3_K_S/m.gguf"),
        ("Q2_K_XL", SHARDS[0]),
    ],
)
def test_a_type_is_a_whole_word_of_the_name(quant, chosen):
    assert only_one("repo", gguf_candidates(NAMES), quant).files[0] == chosen


@pytest.mark.parametrize("quant", ["F32", "Q4_K", "Q4_XS", "Q2_K", ".*"])
def test_a_missing_type_lists_the_models_and_nothing_else(quant):
    with pytest.raises(InputError, match="holds no") as refusal:
        only_one("repo", gguf_candidates(NAMES), quant)
    assert str(refusal.value).partition("name one of ")[2].split(", ") == sorted(NAMES[:11])


def test_an_ambiguous_type_lists_its_matches():
    with pytest.raises(InputError, match=r"several Q8_0 models; name one of m-Q8_0.gguf, m-base-Q8_0.gguf$"):
        only_one("repo", gguf_candidates(NAMES), "Q8_0")


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        (["m-q4_k_m-00001-of-00002.gguf", "m-q4_k_m-00002-of-00002.gguf", "m-q4_k_m.gguf"], None, 2),
        (["Q8_0/m-Q8_0-00001-of-00001.gguf", "m-Q8_0.gguf"], "Q8_0", 1),
        (["MTP/m-MTP-Q8_0.gguf", "m-Q8_0.gguf"], "Q8_0", 1),
        (["m-MTP-Q8_0.gguf", "m-UD-Q8_0.gguf"], "Q8_0", 1),
        (["m-Q4_K_M-draft.gguf", "m.eagle3.Q4_K_M.gguf", "m-Q8_0.gguf"], None, 2),
        (["m-MTP-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "mtp/m-MTP-Q4_K_M.gguf"], None, 0),
    ],
)
def test_a_whole_file_wins_over_shards_and_a_model_over_its_draft_head(names, quant, chosen):
    assert choose(HubRepo("org/repo"), names, quant) == names[chosen]


def test_a_model_in_plain_pieces_is_named_and_so_is_what_runs_instead(hub, caplog):
    hub.files = {"m.IQ1_S.gguf": hub.files["m-Q8_0.gguf"]}
    hub.files |= {f"m.Q4_K_M.gguf.part{number}of2": b"" for number in (1, 2)}
    with pytest.raises(InputError, match=r"m.Q4_K_M.gguf only in pieces, such as m.Q4_K_M.gguf.part1of2"):
        open_model("org/repo:Q4_K_M")
    assert open_model("org/repo").path.name == "m.IQ1_S.gguf"
    assert "this runs m.IQ1_S.gguf, not Q4_K_M or Q8_0" in caplog.text


@pytest.mark.parametrize(
    ("name", "revision", "choice"),
    [
        ("hf.co/org/repo:q8_0", "main", "Q8_0"),
        ("huggingface.co/org/repo:latest", "main", None),
        ("org/repo:latest", "main", None),
        ("https://hf.co/org/repo@v1.0:Q8_0", "v1.0", "Q8_0"),
        ("https://huggingface.co/org/repo/", "main", None),
        ("hf://org/repo/a/b.gguf", "main", "a/b.gguf"),
        ("hf.co/org/repo@refs/pr/3/b.gguf", "refs/pr/3", "b.gguf"),
        ("hf://hf.co/org/repo:a/b.gguf", "main", "a/b.gguf"),
        ("hf://https://huggingface.co/org/repo/tree/refs%2Fpr%2F3", "refs/pr/3", None),
        ("https://huggingface.co/org/repo/resolve/dev/a/m%2B.gguf?download=true", "dev", "a/m+.gguf"),
        ("org/repo@refs/pr/3:f16", "refs/pr/3", "F16"),
    ],
)
def test_the_spellings_of_a_hub_name(name, revision, choice):
    assert parse_source(name) == (HubRepo("org/repo", revision), choice)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("org/repo@", "after the @"),
        ("org/repo@../../x", "after the @"),
        ("org/repo@" + "a" * 81, "80 characters"),
        ("org/repo:Q8_0@v1", "revision comes before the type"),
        ("hf.co/org", "not the name of a hub repository"),
        ("https://example.com/org/repo", "is a URL"),
    ],
)
def test_a_malformed_hub_name_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        parse_source(name)


def test_the_default_is_q4_k_m_then_q8_0_then_the_only_model(hub):
    for number, name in enumerate(("m-Q4_K_M.gguf", "m-Q8_0.gguf")):
        assert contents(f"org/repo{number}") == [hub.files.pop(name)]
    assert contents("org/repo2") == [hub.files[name] for name in SHARDS]
    hub.files["m-Q5_0.gguf"] = b""
    with pytest.raises(InputError, match="several models"):
        open_model("org/repo3")
    assert "mmproj-Q4_K_M.gguf" not in hub.downloaded


def test_offline_the_choice_is_among_the_cached_models(hub, monkeypatch):
    expected = [hub.files[name] for name in SHARDS]
    assert contents("org/repo:q2_k_xl") == expected
    (repo,) = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    assert (repo.repo_id, repo.nb_files) == ("org/repo", 3)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert contents("org/repo") == contents(f"org/repo:{SHARDS[1]}") == expected
    with pytest.raises(InputError, match=rf"Q8_0 is not cached \(only {SHARDS[0]}\), and --offline"):
        open_model("org/repo:Q8_0")
    with pytest.raises(InputError, match="no whole copy of it is cached, and --offline"):
        open_model("org/other:Q4_K_M")
    next(repo.repo_path.glob(f"snapshots/*/{SHARDS[2]}")).resolve().unlink()
    with pytest.raises(InputError, match="no whole copy"):
        open_model("org/repo:Q2_K_XL")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({b"llama": b"llamb"}, "unsupported architecture 'llamb'"),
        ({b"tokenizer.ggml.model": b"tokenizer.ggml.modem"}, "has no tokenizer"),
        ({b"blk.0.attn_q.": b"blk.0.attn_z."}, "attn_q"),
        ({b"GGUF": b"<htm"}, "not a GGUF file"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_its_header(hub, runnable, changes, cause):
    ((old, new),) = changes.items()
    hub.files = {"m-Q4_K_M.gguf": runnable.replace(old, new)}
    with pytest.raises(InputError, match=f"org/repo/m-Q4_K_M.gguf.*{cause}"):
        open_or_default("org/repo")
    assert sum(length for _, _, length in hub.sent) < len(runnable) / 4
    assert not Path(constants.HF_HUB_CACHE).exists()


def test_a_header_may_take_several_requests_and_lie_in_several_shards(hub, runnable, monkeypatch):
    monkeypatch.setattr(gguf, "FIRST_RANGE_BYTES", 512)
    hub.files["m-Q4_K_M.gguf"], seen = runnable, []
    for name in ("org/repo", "org/repo:Q2_K_XL"):
        fetched = open_model(name, seen.append)
        assert seen[-1].metadata.keys() == fetched.metadata.keys()
        assert [(each.name, each.type, each.offset) for each in seen[-1].tensors.values()] == [
            (each.name, each.type, each.offset) for each in fetched.tensors.values()
        ]
    check_runnable(seen[0])


@pytest.mark.parametrize("request_line", ["GET /api", "HEAD /org", "GET /org", "GET /stored"])
def test_a_busy_hub_is_awaited_for_as_long_as_it_asks(hub, pauses, request_line, monkeypatch):
    monkeypatch.setattr(failures, "PAUSES_SECONDS", (1, 2, 4, 8))
    date = formatdate(1000, usegmt=True)
    hub.busy[request_line] = [
        *((429, {"Retry-After": 90}), (429, {"RateLimit": '"api";r=0;t=55'})),
        *((503, {"Retry-After": date}), (503, {"Retry-After": "soon"})),
    ]
    assert contents("org/repo") == [hub.files["m-Q4_K_M.gguf"]]
    assert pauses == [90, 55, 300, 8]


@pytest.mark.parametrize("request_line", ["GET /api", "HEAD /org", "GET /stored"])
def test_a_rate_limit_that_lasts_is_named(hub, pauses, request_line):
    hub.busy[request_line] = [(429, {"Retry-After": 3600})]
    with pytest.raises(InputError, match="429 Too Many Requests; try again in 3,600 s, or set HF_TOKEN"):
        open_model("org/repo")
    assert not pauses


def test_a_split_model_pages_its_experts_from_the_hubs_cache(hub, tmp_path):
    layouts = write_layouts(tmp_path)
    hub.files = {f"Q4_K_M/{path.name}": path.read_bytes() for path in layouts["fused"].shards}
    answers = []
    for checkpoint in (layouts["stacked"], open_model("org/repo")):
        with start(checkpoint, 1, experts="ssd") as coordinator:
            answers.append(
                answer(coordinator, prompt=[1, 2, 3], max_tokens=2, sampling=SamplingParams(seed=1))
            )
    assert answers[0] == answers[1]


def test_what_the_client_has_downloaded_is_not_fetched_again(hub):
    path = huggingface_hub.hf_hub_download("org/repo", "m-Q8_0.gguf")
    assert str(open_model("org/repo:Q8_0").path) == path
    assert len(hub.sent) == 1


def test_cut_connections_resume_within_a_run_and_in_the_next(hub, monkeypatch):
    content = hub.files["m-Q4_K_M.gguf"]
    monkeypatch.setattr(ranges, "PIECE_BYTES", 1000)
    monkeypatch.setattr(gguf, "FIRST_RANGE_BYTES", 2000)
    hub.cut_after, hub.cut_at = 700, 3000
    with pytest.raises(InputError, match=r"broke off at \d+%.*run this again"):
        open_model("org/repo")
    for thread in [each for each in threading.enumerate() if each.name == "pipe-download"]:
        thread.join(30)
    hub.cut_after = hub.cut_at = None
    assert contents("org/repo") == [content]
    assert sum(length for _, _, length in hub.sent) == len(content) + 2 * 2000  # each run reads the header
    assert max(length for _, _, length in hub.sent if length != 2000) == 1000


def test_pieces_come_over_several_connections_and_spare_the_hub(hub, monkeypatch):
    monkeypatch.setattr(ranges, "PIECE_BYTES", 500)
    monkeypatch.setattr(ranges, "CONNECTIONS", 4)
    together, content = threading.Barrier(4, timeout=30), hub.files["m-Q4_K_M.gguf"]
    hub.on_range = lambda start: 500 <= start < 2500 and together.wait()
    assert contents("org/repo") == [content] and not together.broken
    assert sum(line.startswith("GET /org") for line in hub.requests) == 2  # the header, and the first piece


def test_a_storage_address_that_has_expired_is_asked_for_again(hub, monkeypatch):
    monkeypatch.setattr(ranges, "PIECE_BYTES", 500)
    monkeypatch.setattr(ranges, "CONNECTIONS", 1)
    hub.token = "hf_right"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    hub.on_range = lambda start: start == 1000 and hub.busy.update({"GET /stored": [(403, {})]})
    assert contents("org/repo") == [hub.files["m-Q4_K_M.gguf"]]
    assert sum(line.startswith("GET /org") for line in hub.requests) == 3
    assert set(hub.tokens_at_storage) == {None}


def test_a_server_that_ignores_ranges_still_gives_the_right_file(hub, monkeypatch):
    monkeypatch.setattr(gguf, "FIRST_RANGE_BYTES", 512)
    monkeypatch.setattr(ranges, "PIECE_BYTES", 100)
    hub.honours_ranges, hub.cut_at = False, 3000
    with pytest.raises(InputError, match="broke off"):
        open_model("org/repo")
    hub.cut_at, hub.sent = None, []
    assert contents("org/repo") == [hub.files["m-Q4_K_M.gguf"]]
    assert len(hub.sent) < 8  # and not one for each piece


def test_a_damaged_download_is_discarded(hub):
    hub.damages = True
    with pytest.raises(InputError, match="damaged"):
        open_model("org/repo")
    hub.damages = False
    assert contents("org/repo") == [hub.files["m-Q4_K_M.gguf"]]


def test_downloads_that_start_together_fetch_the_weights_once(hub, monkeypatch):
    monkeypatch.setattr(gguf, "FIRST_RANGE_BYTES", 2000)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(contents, ["org/repo"] * 3)) == [[hub.files["m-Q4_K_M.gguf"]]] * 3
    assert sum(length > 2000 for _, _, length in hub.sent) == 1


def test_the_disk_must_have_room_for_all_shards_before_the_first_arrives(hub, monkeypatch):
    disk = SimpleNamespace(free=sum(len(hub.files[name]) for name in SHARDS) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    with pytest.raises(InputError, match=r"the download needs .* free; make room"):
        open_model("org/repo:Q2_K_XL")
    assert not list(Path(constants.HF_HUB_CACHE).glob("*/blobs/*"))
    disk.free += 1
    assert len(open_model("org/repo:Q2_K_XL").shards) == 3


def test_refusals_name_their_cause(hub):
    with pytest.raises(InputError, match=r"no absent\.gguf model; name one of"):
        open_model("org/repo:absent.gguf")
    del hub.files[SHARDS[1]]
    with pytest.raises(InputError, match=f"lacks the shard {SHARDS[1]}"):
        open_model("org/repo:Q2_K_XL")
    hub.files = {"../../m-Q4_K_M.gguf": b"", "/m-Q4_K_M.gguf": b""}
    with pytest.raises(InputError, match="holds no GGUF model"):
        open_model("org/repo:Q4_K_M")
    assert hub.sent == []


def test_a_gated_repository_opens_with_a_token_that_storage_never_sees(hub, monkeypatch):
    hub.token = "hf_right"
    with pytest.raises(InputError, match=r"gated; accept its terms at .*org/repo and set HF_TOKEN"):
        open_model("org/repo")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(InputError, match=r"gated.*the account of your token"):
        open_model("org/repo")
    command = ["inspect", "--json", "-hf", "org/repo:Q8_0", "-hff", SHARDS[2], "--hf-token", "hf_right"]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "launch", *command]))
    assert [name.split(f"{hub.commit}/")[1] for name in report["files"]] == SHARDS
    assert set(hub.tokens_at_storage) == {None}


def test_the_flag_means_the_hub_on_every_node_even_beside_a_folder_of_that_name(hub, tmp_path, monkeypatch):
    (tmp_path / "org/repo").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    name = _name_for_other_nodes(parse_arguments(["run", "-hf", "org/repo:q8_0"]).model)
    assert contents(name) == [hub.files["m-Q8_0.gguf"]]
    for flags, cause in ((["-hff", "a.gguf"], "repository of -hf"), (["a.gguf", "-hf", "a/b"], "two models")):
        with pytest.raises(InputError, match=cause):
            parse_arguments(["run", *flags])
