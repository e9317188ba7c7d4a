"""This tells what kind of disk a file lies on, through LVM, LUKS and RAID, and times its reads."""

import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pipe.formats.io.direct import DISK_BLOCK, aligned_bytes

FAST_DISK = "an SSD"  # also whatever cannot be told
_SHARED = "a network or shared folder"
# Assumed rates for scattered reads of about a megabyte.
DISK_BYTES_PER_SECOND = {
    FAST_DISK: 2e9,
    "a SATA SSD": 5e8,
    "a USB disk": 3e8,
    _SHARED: 1e8,
    "a spinning disk": 8e7,
    "a memory card": 6e7,
}

_SHARED_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "9p", "drvfs", "ceph", "virtiofs", "lustre", "gpfs", "beegfs"),
    *(f"fuse.{name}" for name in ("sshfs", "rclone", "s3fs", "gcsfuse", "glusterfs", "juicefs")),
)


def disk_kind(path: Path, root: Path = Path("/")) -> str:
    """Returns the slowest kind among the disks under a file, or under a folder that is yet to be made."""
    device = next(each for each in (path.resolve(), *path.resolve().parents) if each.exists()).stat().st_dev
    block = root / f"sys/dev/block/{os.major(device)}:{os.minor(device)}"
    system, source, _ = mount_of(path, root)
    if system.startswith(_SHARED_FILE_SYSTEMS):
        return _SHARED
    if not block.exists() and source.startswith("/dev/"):  # btrfs and FUSE number their mounts themselves
        block = root / "sys/class/block" / (root / source[1:]).resolve().name
    with suppress(OSError):
        return min(_kinds(block), key=DISK_BYTES_PER_SECOND.__getitem__)
    return FAST_DISK


def read_speed(path: Path, size: int = 1 << 20, depth: int = 8, seconds: float = 0.5) -> float:
    """Returns the bytes per second of direct reads of one size at random places, `depth` at a time."""
    blocks = (path.stat().st_size - (size := size - size % DISK_BLOCK)) // DISK_BLOCK
    memory = aligned_bytes(max(depth * size, 16 << 20))  # enough for huge pages, as the expert cache has
    memory.fill(0)

    def read(lane: int) -> int:
        total, buffer = 0, memory[lane * size :][:size].data
        while time.perf_counter() < started + seconds:
            total += os.preadv(descriptor, [buffer], random.randrange(blocks) * DISK_BLOCK)
        return total

    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        with ThreadPoolExecutor(depth) as threads:
            started = time.perf_counter()
            return sum(threads.map(read, range(depth))) / (time.perf_counter() - started)
    finally:
        os.close(descriptor)


def mount_of(path: Path, root: Path = Path("/")) -> tuple[str, str, str]:
    """Returns the file system, the source and the point of the mount that a path lies in."""
    found, depth, path = ("", "", ""), 0, path.resolve()
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/mountinfo").read_bytes()).splitlines():
            point = Path(line.split(" ")[4].replace("\\040", " "))
            if path.is_relative_to(point) and len(point.parts) >= depth:
                system, source, *_ = line.partition(" - ")[2].split(" ")
                found, depth = (system, source, str(point)), len(point.parts)
    return found


def _kinds(block: Path) -> Iterator[str]:
    disk = block.resolve(strict=True)
    disk = disk.parent if (disk / "partition").exists() else disk
    buses = {part.rstrip("0123456789") for part in disk.parts}
    if below := list(disk.glob("slaves/*")):
        for each in below:
            yield from _kinds(each)
    elif "usb" in buses:
        yield "a USB disk"
    elif "mmcblk" in buses:
        yield "a memory card"
    elif "ata" in buses:  # a virtual disk calls itself rotational, whatever lies beneath
        yield "a spinning disk" if (disk / "queue/rotational").read_text().strip() == "1" else "a SATA SSD"
    else:
        yield FAST_DISK
