"""Plans over several hosts, and what a host finds out about itself."""

import os
import pickle
from dataclasses import replace

import pytest

from launch.output.plan_text import describe
from pipe.errors import InputError
from pipe.planning.hardware.host import probe_files, probe_host
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.transport.speed import LinkSpeed
from tests.support.hardware import GIB, gpu, host


def node(name, *gpus, **options):
    return host(*gpus, name=name, address=f"192.0.2.{ord(name[0])}", **options)


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text + "\n")


def places(plan):
    return [f"{plan.hosts[stage.host].name}/{stage.device}" for stage in plan.stages]


def test_nodes_go_by_name_or_address_and_the_coordinator_needs_no_stage(shaped):
    hosts = [node("a", cores=0), node("b.example", 24 * GIB), node("c"), node("d")]
    plan = make_plan(shaped("tinyllama"), Settings(devices="192.0.2.99/cpu, B/cuda:0"), hosts)
    assert places(plan) == ["c/cpu", "b.example/cuda:0"]
    assert ([each.node for each in plan.hosts], plan.runtime) == (["a", "c", "b.example"], "ray")
    assert "c/cpu" in plan.stage_name(0)


@pytest.mark.parametrize("devices", ["x/cpu", "b/cuda:1"])
def test_what_is_not_in_the_cluster_is_refused_with_what_is(shaped, devices):
    with pytest.raises(InputError, match=r"has a \(192.0.2.97\): cpu \(8 free cores\); b .*, cuda:0"):
        make_plan(shaped("tinyllama"), Settings(devices=devices), [node("a"), node("b", 8 * GIB)])


def test_auto_takes_the_gpus_of_all_hosts_and_each_has_its_own_pool(shaped):
    hosts = [node("a", cores=0), node("b", 6 * GIB, ram=8 * GIB), node("c", 6 * GIB, ram=8 * GIB)]
    plan = make_plan(shaped("30b-a3b"), Settings(), hosts)
    assert places(plan) == ["b/cuda:0", "c/cuda:0"]
    assert [pool.host for pool in plan.pools] == [1, 2] and {stage.pool for stage in plan.stages} == {0, 1}
    assert "ssd" not in plan.experts
    assert all(plan.bytes_on("cpu", number) <= each.ram_bytes for number, each in enumerate(plan.hosts))


def test_layers_follow_each_hosts_memory_before_any_host_pages(shaped):
    hosts = [node("a", cores=0), node("b", ram=6 * GIB), node("c", ram=16 * GIB)]
    plan = make_plan(shaped("30b-a3b"), Settings(), hosts)
    assert sorted(places(plan)) == ["b/cpu", "c/cpu"]
    assert set(plan.experts) == {"stage"}


def test_only_the_host_that_is_short_pages(shaped):
    hosts = [node("a", ram=32 * GIB), node("b", ram=GIB * 5 // 8)]
    plan = make_plan(shaped("30b-a3b"), Settings(devices="a/cpu,b/cpu"), hosts)
    assert plan.fits
    assert [cache.host for cache in plan.caches] == [1]


def test_each_host_reads_its_own_copy(moe):
    files = replace(probe_files(moe.shards), direct_refusal="Invalid argument")
    files = replace(files, stamps=(files.stamps[0]._replace(path="/models/copy.gguf"),))
    plan = make_plan(moe, Settings(devices="a/cpu,b/cpu"), [node("a"), node("b", files=files)])
    assert [each.model for each in plan.hosts] == [str(moe.path), "/models/copy.gguf"]
    assert not plan.hosts[1].reads.direct
    assert any(warning.startswith("b: the file system refuses") for warning in plan.warnings)


def test_hosts_and_plans_travel(moe):
    here = replace(probe_host(), files=probe_files(moe.shards))
    plan = make_plan(moe, Settings(), [here])
    assert pickle.loads(pickle.dumps((here, plan))) == (here, plan)


@pytest.mark.parametrize(
    ("device", "rotational", "system", "kind"),
    [
        ("pci0/ata1/host0/block/sda/sda1", "1", "ext4", "a spinning disk"),
        ("pci0/ata1/host0/block/sda/sda1", "0", "ext4", "a SATA SSD"),
        ("pci0/usb2/host0/block/sda/sda1", "0", "ext4", "a USB disk"),
        ("pci0/virtio2/block/vda/vda1", "1", "ext4", "an SSD"),
        ("none/none", "0", "nfs4", "a network or shared folder"),
    ],
)
def test_the_kind_of_disk(moe, tmp_path, device, rotational, system, kind):
    number = f"{os.major(moe.path.stat().st_dev)}:{os.minor(moe.path.stat().st_dev)}"
    partition = tmp_path / "sys/devices" / device
    files = {
        partition / "partition": "1",
        partition.parent / "queue/rotational": rotational,
        tmp_path
        / "proc/self/mountinfo": f"36 35 {number} / {moe.path.parent} rw shared:1 - {system} source rw",
    }
    write(tmp_path, files)
    (tmp_path / "sys/dev/block").mkdir(parents=True)
    (tmp_path / "sys/dev/block" / number).symlink_to(partition)
    assert probe_files(moe.shards, tmp_path).disk == kind


@pytest.mark.parametrize("system", ["ext4", "btrfs"])
def test_the_slowest_disk_shows_through_lvm_and_raid(moe, tmp_path, system):
    """btrfs gives its mounts numbers of their own, so only the mount's source names the device."""
    devices = tmp_path / "sys/devices"
    nvme, hdd = devices / "pci0/nvme/nvme0n1", devices / "pci0/ata1/block/sda"
    raid, volume = devices / "virtual/block/md0", devices / "virtual/block/dm-0"
    mount = (
        f"1 0 8:1 / / rw - ext4 /dev/root rw\n2 1 0:77 / {moe.path.parent} rw - {system} /dev/mapper/vg rw"
    )
    write(
        tmp_path, {nvme / "queue/rotational": "0", hdd / "queue/rotational": "1", hdd / "sda2/partition": "2"}
    )
    write(tmp_path, {"proc/self/mountinfo": mount, "dev/dm-0": ""})
    number = f"{os.major(moe.path.stat().st_dev)}:{os.minor(moe.path.stat().st_dev)}"
    links = {raid / "slaves/nvme0n1": nvme, raid / "slaves/sda2": hdd / "sda2", volume / "slaves/md0": raid}
    links |= {tmp_path / "dev/mapper/vg": tmp_path / "dev/dm-0"}
    links |= {tmp_path / ("sys/class/block/dm-0" if system == "btrfs" else f"sys/dev/block/{number}"): volume}
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    assert probe_files(moe.shards, tmp_path).disk == "a spinning disk"


MEMINFO = {
    "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {2 << 20} kB",
    "proc/self/cgroup": "0::/a/b",
}
ZFS = {"proc/spl/kstat/zfs/arcstats": f"9 1 0x01\nname type data\nc_min 4 {2 * GIB}\nsize 4 {42 * GIB}"}


@pytest.mark.parametrize(
    ("most", "high", "free"), [("max", GIB, GIB), (GIB // 2, GIB, GIB // 2), ("max", "max", 2 * GIB)]
)
def test_the_lesser_of_a_groups_limits_holds(tmp_path, most, high, free):
    limits = {"max": most, "high": high, "current": 0}
    write(tmp_path, MEMINFO | {f"sys/fs/cgroup/a/memory.{name}": str(size) for name, size in limits.items()})
    assert probe_host(root=tmp_path).free_bytes == free


def test_ram_may_count_on_the_cache_of_zfs_but_not_pass_a_groups_limit(shaped, tmp_path):
    write(tmp_path, MEMINFO | ZFS)
    here = probe_host(root=tmp_path)
    plan = make_plan(shaped("30b-a3b"), Settings(ram=40 * GIB), [here])
    assert (plan.home.ram_bytes, set(plan.experts)) == (40 * GIB, {"stage"})
    assert "only 2.00 GiB is free, so the budget counts on ZFS to shrink its cache" in plan.warnings
    assert 16 * GIB < here.default_budget < 22 * GIB
    write(tmp_path, {"sys/fs/cgroup/a/memory.max": str(8 * GIB), "sys/fs/cgroup/a/memory.current": "0"})
    assert probe_host(root=tmp_path).most_bytes == 8 * GIB


def test_links_count_in_the_estimate(shaped):
    def plan(*link):
        hosts = [node("a"), node("b", links={"a": LinkSpeed(*link)})]
        return make_plan(shaped("tinyllama"), Settings(devices="a/cpu,b/cpu"), hosts)

    near, far, narrow = plan(0, 1e12), plan(0.01, 1e12), plan(0, 1e5)
    seconds = [1 / each.estimate.decode_tokens_per_second for each in (near, far, narrow)]
    assert seconds[1:] == pytest.approx([seconds[0] + 0.02, seconds[0] + 4 * 2048 / 1e5])
    assert narrow.estimate.prefill_bottleneck == "the link to b"
    assert narrow.estimate.prefill_tokens_per_second == pytest.approx(1e5 / (4 * 2048))
    assert "link between a and b: 0 ms round trip, 0.8 Mbit/s" in describe(narrow)
    assert far.to_json()["link_speeds"] == [None, *[{"latency_seconds": 0.01, "bytes_per_second": 1e12}] * 2]


def test_auto_leaves_out_a_far_host_unless_the_model_needs_it(shaped):
    def plan(model, latency, vram):
        far = node("b", gpu(0, 24 * GIB, 1500e9), links={"a": LinkSpeed(latency, 1e9)})
        return places(make_plan(shaped(model), Settings(context=4096), [node("a", vram), far]))

    assert "b/cuda:0" in plan("tinyllama", 1e-5, 8 * GIB)
    assert plan("tinyllama", 0.01, 8 * GIB) == ["a/cuda:0"]
    assert "b/cuda:0" in plan("30b-a3b", 0.001, 2 * GIB)
