"""These functions find the cores, RAM and GPUs left to this process, and how it can read the model."""

import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipe.backends.cpu.rates import physical_cores
from pipe.backends.cuda.device.discovery import GpuSurvey, survey_gpus
from pipe.formats.checkpoint import Checkpoint, Preview
from pipe.formats.io.direct import FileStamp, direct_refusal
from pipe.native.loader import instruction_set
from pipe.planning.cost.time import CpuRates
from pipe.planning.hardware.disk import FAST_DISK, disk_kind
from pipe.planning.hardware.measured import cpu_rates, disk_speed
from pipe.transport.speed import LinkSpeed

_HEADROOM_BYTES = 32 << 20
_MOST_OWN_BYTES = 64 << 20  # any more belongs to a program that has imported pipe
_NO_GPUS = GpuSurvey([], {}, "no GPU was found")


@dataclass(frozen=True)
class ModelFiles:
    """This describes one host's copy of the model, and how it can be read."""

    stamps: tuple[FileStamp, ...]  # of each shard, in order
    direct_refusal: str | None = None  # why they cannot be read around the page cache
    disk: str = FAST_DISK
    digest: str = ""  # of samples, where nodes compare their copies
    disk_speed: float | None = None  # in bytes per second, if it has been measured

    def as_before(self, stamps: Iterable[FileStamp]) -> "ModelFiles":
        """Returns the files with their earlier stamps, so that a new plan accepts no new content."""
        earlier = {stamp.path: stamp for stamp in stamps}
        return replace(self, stamps=tuple(earlier.get(stamp.path, stamp) for stamp in self.stamps))


def probe_files(shards: Sequence[Path], root: Path = Path("/"), *, measures: bool = False) -> ModelFiles:
    stamps, refusal = tuple(FileStamp.of(path) for path in shards), direct_refusal(shards)
    largest = Path(max(stamps, key=lambda stamp: stamp.size).path)
    speed = disk_speed(largest, measures and not refusal)
    return ModelFiles(stamps, refusal, disk_kind(shards[0], root), disk_speed=speed)


def files_of(checkpoint: Checkpoint, *, measures: bool) -> ModelFiles:
    """Describes this host's copy of a model, or the copy that it would get."""
    if not isinstance(checkpoint, Preview):
        return probe_files(checkpoint.shards, measures=measures)
    stamps = tuple(stamp._replace(path=checkpoint.name) for stamp in expected_stamps(checkpoint))
    folder = checkpoint.folder
    return ModelFiles(stamps, disk=disk_kind(folder), disk_speed=disk_speed(folder, measures))


def expected_stamps(checkpoint: Checkpoint) -> tuple[FileStamp, ...]:
    """Returns stamps that tell the planner the sizes of shards that are yet to be fetched."""
    ends = dict.fromkeys(checkpoint.shards, 0)
    for tensor in checkpoint.stored.values():
        ends[tensor.path] = max(ends[tensor.path], tensor.offset + tensor.nbytes)
    return tuple(FileStamp(str(path), 0, size, 0, 0) for path, size in ends.items())


@dataclass(frozen=True)
class Host:
    """A host is what a machine or its container leaves to this process.

    It is plain data, so that each node of a cluster can send its own.
    """

    cores: int  # physical, within the affinity mask and the CPU quota
    free_bytes: int
    instruction_set: str
    total_bytes: int = 0  # of the machine or container
    files: ModelFiles | None = None  # None: the planner's own checkpoint
    survey: GpuSurvey = _NO_GPUS
    # These three are empty without a cluster. `node` is the cluster's own handle, which the plan hands back.
    name: str = ""
    address: str = ""
    node: str = ""
    links: Mapping[str, LinkSpeed] = field(default_factory=dict)  # to other nodes, as measured from here
    hidden_bytes: int = 0  # in ZFS's cache, which gives way although Linux counts it as used
    rates: CpuRates | None = None  # if they have been measured

    @property
    def most_bytes(self) -> int:
        """Returns the most that --ram may ask for."""
        return self.free_bytes + self.hidden_bytes

    @property
    def default_budget(self) -> int:
        """Returns the RAM that a plan may take without --ram.

        Ray kills workers once 95% of memory is in use, so it stops short of that. On a host that is nearly
        there, it is half of what is free.
        """
        free = self.free_bytes + self.hidden_bytes // 2  # ZFS is slow to give way
        return max(free - self.total_bytes // 20 - _HEADROOM_BYTES, free // 2)


def probe_host(gpus: Collection[int] | None = (), root: Path = Path("/")) -> Host:
    """Returns this host, without its copy of the model. It opens only the given `gpus`, or with None all."""
    levels = list(_memory(root))
    free, total = map(min, zip(*levels, strict=True))
    hidden = min([levels[0][0] + _zfs_cache_bytes(root), *(left for left, _ in levels[1:])]) - free
    # A plan counts its own interpreter, which is already running.
    own = re.search(r"RssAnon:\s*(\d+) kB", _read(root / "proc/self/status"))
    free += min(1024 * int(own[1]), _MOST_OWN_BYTES) if own else 0
    cores = min(len(physical_cores(root)), *_quota_cores(root))
    survey = survey_gpus(gpus, free) if gpus is None or gpus else _NO_GPUS
    rates = cpu_rates(cores, total, room_bytes=0)
    return Host(cores, free, instruction_set(), total, survey=survey, hidden_bytes=hidden, rates=rates)


def _quota_cores(root: Path) -> Iterator[int]:
    yield os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        words = _read(group / "cpu.max").split()  # version 2, then version 1
        quota, period = words or (_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us"))
        if quota.isdigit():
            yield math.ceil(int(quota) / int(period))


def _memory(root: Path) -> Iterator[tuple[int, int]]:
    """Yields the free and total bytes at each level that has a limit."""
    machine = _counters((root / "proc/meminfo").read_text())
    yield 1024 * machine["MemAvailable:"], 1024 * machine["MemTotal:"]
    for group in _control_groups(root, "memory"):
        # Beyond memory.high nothing is killed, but the kernel throttles the group and swaps it out.
        limits = (_read(group / f"memory.{name}") for name in ("max", "high", "limit_in_bytes"))
        limit = min(filter(str.isdigit, limits), key=int, default="")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            counters = _counters(_read(group / "memory.stat"))
            # The page cache counts as used, but gives way.
            cache = sum(
                counters.get(f"total_{key}", counters.get(key, 0)) for key in ("active_file", "inactive_file")
            )
            yield max(int(limit) - int(used) + cache, 0), int(limit)


def _zfs_cache_bytes(root: Path) -> int:
    rows = map(str.split, _read(root / "proc/spl/kstat/zfs/arcstats").splitlines())
    sizes = {words[0]: int(words[-1]) for words in rows if words[0] in ("size", "c_min")}
    return max(sizes.get("size", 0) - sizes.get("c_min", 0), 0)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's group and all above it, since a limit at any level binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _counters(text: str) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, text.splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
