"""The RAM for parked state, in plans of a model with random weights."""

from dataclasses import replace

import pytest

from pipe.errors import InputError
from pipe.planning.hardware.host import probe_files, probe_host
from pipe.planning.planner import make_plan
from pipe.settings import Settings

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def plan(moe):
    host = replace(probe_host(), files=probe_files(moe.shards), free_bytes=64 * GIB, total_bytes=64 * GIB)
    fixed = {"devices": "cpu,cpu", "runtime": "local", "context": 1024}
    return lambda **keywords: make_plan(moe, Settings.from_keywords(**fixed | keywords), [host])


def test_by_default_it_takes_under_half_of_what_is_left_and_nothing_from_a_tight_budget(plan):
    roomy = plan(ram="4GiB")
    needed = roomy.bytes_on("cpu")
    assert needed == plan(ram="4GiB", cache_ram=0).most_ram()
    assert 0.4 < (roomy.most_ram() - needed) / (4 * GIB - needed) < 0.5
    assert sum(roomy.parking.ram_bytes) == pytest.approx(roomy.most_ram() - needed, abs=2)
    assert plan(ram=needed + 200 * MIB).parking is plan(ram="4GiB", cache_prompt=False).parking is None


def test_what_the_flags_ask_for_counts_against_the_budget(plan, tmp_path):
    needed = plan(ram="1GiB", cache_ram=0).bytes_on("cpu")
    assert plan(ram="1GiB", cache_ram="512").most_ram() == needed + 512 * MIB
    assert (
        needed + 48 * MIB < plan(ram="1GiB", cache_ram=0, cache_dir=tmp_path).most_ram() < needed + 96 * MIB
    )
    assert "--cache-ram" in plan(ram="1GiB", cache_ram="1GiB").shortfall


@pytest.mark.parametrize(
    ("text", "size"), [("8192", 8 * GIB), (" 8 GB", 8 * GIB), ("0", 0), ("-1", None), (5, 5)]
)
def test_its_size_is_read_as_llama_cpp_reads_it_or_with_a_unit(text, size):
    assert Settings.from_keywords(cache_ram=text).cache_ram == size


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"cache_ram": "-2"}, "--cache-ram: '-2' is not a size"),
        ({"cache_dir": ""}, "--cache-dir needs"),
        ({"cache_dir_size": "1MiB"}, "--cache-dir-size must be from 16MiB"),
        ({"cache_dir": "x", "cache_prompt": False}, "--no-cache-prompt turns off"),
    ],
)
def test_bad_settings_are_refused(keywords, cause):
    with pytest.raises(InputError, match=cause):
        Settings.from_keywords(**keywords)
