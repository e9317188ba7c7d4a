"""Plans over several hosts, and what a host finds out about itself."""

import os
import pickle
from dataclasses import replace

import pytest

from pipe.errors import InputError
from pipe.planning.hardware.host import probe_files, probe_host
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from tests.support.hardware import GIB, host


def node(name, *gpus, **options):
    return host(*gpus, name=name, address=f"192.0.2.{ord(name[0])}", **options)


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
    here = probe_host(moe.shards)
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
        tmp_path / "proc/self/mountinfo": f"36 35 {number} / /models rw shared:1 - {system} source rw",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    (tmp_path / "sys/dev/block").mkdir(parents=True)
    (tmp_path / "sys/dev/block" / number).symlink_to(partition)
    assert probe_files(moe.shards, tmp_path).disk == kind
