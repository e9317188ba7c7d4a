import json
import re
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipe.errors import InputError
from pipe.planning.hardware.devices import Device, parse_devices
from pipe.planning.hardware.host import Host, probe_host
from pipe.planning.planner import make_plan
from pipe.planning.search.place_layers import LayerCosts, split_layers
from pipe.settings import Settings

GIB = 1 << 30
HOST = Host(cores=8, free_bytes=16 * GIB, instruction_set="avx2")


def plan(checkpoint, host=HOST, **options):
    return make_plan(checkpoint, Settings(**options), [host])


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 1000), min_size=4, max_size=12),
    st.lists(st.integers(1, 16), min_size=1, max_size=4),
)
def test_the_split_owns_each_layer_once_and_none_has_a_quicker_slowest_stage(costs, speeds):
    def slowest(ranges):
        return max(
            sum(costs[each.start : each.stop]) / speed for each, speed in zip(ranges, speeds, strict=True)
        )

    ranges = split_layers([LayerCosts([cost / speed for cost in costs]) for speed in speeds])
    assert all(ranges)
    assert [layer for layers in ranges for layer in layers] == list(range(len(costs)))
    others = (
        [range(*ends) for ends in pairwise([0, *cuts, len(costs)])]
        for cuts in combinations(range(1, len(costs)), len(speeds) - 1)
    )
    assert slowest(ranges) == pytest.approx(min(map(slowest, others)))


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=4, max_size=9),
    st.lists(st.tuples(st.integers(1, 1000), st.integers(0, 30), st.booleans()), min_size=1, max_size=4),
)
def test_a_stage_that_must_overfill_does_not_spoil_the_times_of_the_others(layers, stages):
    def rank(ranges):
        over, times = {False: 0, True: 0}, []
        for own, (slowness, room, is_ram) in zip(ranges, stages, strict=True):
            over[is_ram] += max(sum(layers[layer][1] for layer in own) - room, 0) ** 2
            times.append(slowness * sum(layers[layer][0] for layer in own))
        return over[False], over[True], max(times)

    sizes = [size << 30 for _, size in layers]
    takers = [
        LayerCosts([slowness * cost for cost, _ in layers], sizes, room=room << 30, room_is_ram=is_ram)
        for slowness, room, is_ram in stages
    ]
    others = (
        [range(*ends) for ends in pairwise([0, *cuts, len(layers)])]
        for cuts in combinations(range(1, len(layers)), len(stages) - 1)
    )
    assert rank(split_layers(takers)) == min(map(rank, others))


def test_the_split_follows_cost_speed_and_room():
    assert split_layers([LayerCosts([1] * 7 + [5])] * 2) == [range(6), range(6, 8)]
    assert split_layers([LayerCosts([3] * 8), LayerCosts([1] * 8)]) == [range(2), range(2, 8)]
    assert split_layers([LayerCosts([3] * 8), LayerCosts([1] * 8, [10] * 8, room=35)]) == [
        range(5),
        range(5, 8),
    ]
    assert sorted(map(len, split_layers([LayerCosts([1] * 9)] * 4))) == [2, 2, 2, 3]


def test_defaults(moe):
    single, triple = plan(moe), plan(moe, devices="cpu,cpu,cpu")
    assert (single.runtime, single.context, single.warnings, single.stages[0].threads) == (
        "local",
        1024,
        (),
        8,
    )
    assert (triple.runtime, [stage.threads for stage in triple.stages]) == ("ray", [2, 3, 3])
    assert "a single stream is slower" in triple.warnings[0]


def test_json(moe):
    data = json.loads(json.dumps(plan(moe, devices="cpu=1GiB,cpu").to_json()))
    assert (data["version"], data["fits"], data["experts"]) == (1, True, ["stage"] * 4)
    assert [(s["device"], s["layers"], s["limit_bytes"]) for s in data["stages"]] == [
        ("cpu", [0, 1], GIB),
        ("cpu", [2, 3], HOST.default_budget),
    ]
    assert sum(stage["bytes"] for stage in data["stages"]) > sum(
        tensor.nbytes for tensor in moe.tensors.values()
    )


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"context": 2048}, "past the trained length of 1024"),
        ({"threads": 9}, "9 threads share 8"),
        ({"backend": "torch"}, "torch back end"),
        ({"host": Host(8, GIB, "portable")}, "portable kernels"),
    ],
)
def test_slower_paths_are_named(moe, options, warning):
    (only,) = plan(moe, **options).warnings
    assert warning in only


@pytest.mark.parametrize("options", [{"devices": "cpu=100MiB"}, {"host": Host(2, GIB // 2, "avx2")}])
def test_a_refusal_gives_the_shortfall_and_a_context_that_fits(moe, options):
    refused = plan(moe, context=1_000_000, **options)
    with pytest.raises(InputError, match="GiB short"):
        refused.require_fit()
    context = int(re.search(r"fits with -c (\d+)", refused.shortfall)[1])
    assert plan(moe, context=context, **options).fits
    assert not plan(moe, context=2 * context, **options).fits


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"devices": "cpu," * 5}, "5 stages.*only 4 layers"),
        ({"devices": "cuda:99"}, "cuda:99 is not there"),
        ({"devices": "tpu"}, "'tpu' is not a device"),
        ({"devices": "cpu,,cpu"}, "'' is not a device"),
        ({"devices": "cpu=10"}, "'10' is not a size"),
        ({"threads": 0}, "-t must be"),
        ({"micro_batch": 10**6}, "-ub must be"),
        ({"runtime": "mpi"}, "--runtime must be one of"),
    ],
)
def test_bad_settings(moe, options, cause):
    with pytest.raises(InputError, match=cause):
        plan(moe, **options)


def test_devices_read_as_people_type_them():
    assert parse_devices(" CPU=10 GB, cuda:1=9.5gib ,CUDA0=512M,") == [
        Device("cpu", 10 * GIB),
        Device("cuda:1", 19 * GIB // 2),
        Device("cuda:0", GIB // 2),
    ]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/outer/inner",
            "sys/fs/cgroup/outer/inner/memory.max": "max",
            "sys/fs/cgroup/outer/inner/cpu.max": "max 100000",
            "sys/fs/cgroup/outer/cpu.max": "50000 100000",
            "sys/fs/cgroup/outer/memory.max": "1000",
            "sys/fs/cgroup/outer/memory.current": "700",
            "sys/fs/cgroup/outer/memory.stat": "anon 500\nactive_file 50\ninactive_file 150",
        },
        {
            "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limits_bind(tmp_path, files):
    for name, text in (files | {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    host = probe_host(root=tmp_path)
    assert (host.cores, host.free_bytes) == (1, 500)
    assert host.total_bytes == 1000


@pytest.mark.parametrize(
    ("mask", "quota", "cores"),
    [(range(16), "max", 8), ({0, 8, 1, 9, 2}, "max", 3), (range(16), "250000", 3), ({0, 8}, "400000", 1)],
)
def test_threads_default_to_the_physical_cores_within_the_mask_and_the_quota(
    moe, tmp_path, monkeypatch, mask, quota, cores
):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)} | {
        "proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/cpu.max": f"{quota} 100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(mask))
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    assert make_plan(moe, Settings(), [probe_host(root=tmp_path)]).stages[0].threads == cores
