"""This tells what kind of disk a file lies on, through LVM, LUKS and RAID."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Assumed rates for scattered reads of about a megabyte.
DISK_BYTES_PER_SECOND = {
    "an SSD": 2e9,
    "a SATA SSD": 5e8,
    "a USB disk": 3e8,
    "a network or shared folder": 1e8,
    "a spinning disk": 8e7,
    "a memory card": 6e7,
}
FAST_DISK = "an SSD"  # also whatever cannot be told

_SHARED = "a network or shared folder"
_SHARED_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "9p", "drvfs", "ceph", "virtiofs", "lustre", "gpfs", "beegfs"),
    *(f"fuse.{name}" for name in ("sshfs", "rclone", "s3fs", "gcsfuse", "glusterfs", "juicefs")),
)


def disk_kind(path: Path, root: Path = Path("/")) -> str:
    """Returns the slowest kind among the disks under a file, or under a folder that is yet to be made."""
    path = next(each for each in (path.resolve(), *path.resolve().parents) if each.exists())
    device = path.stat().st_dev
    block = root / f"sys/dev/block/{os.major(device)}:{os.minor(device)}"
    system, source = _mount(path, root)
    if system.startswith(_SHARED_FILE_SYSTEMS):
        return _SHARED
    if not block.exists() and source.startswith("/dev/"):  # btrfs and FUSE number their mounts themselves
        block = root / "sys/class/block" / (root / source[1:]).resolve().name
    with suppress(OSError):
        return min(_kinds(block), key=DISK_BYTES_PER_SECOND.__getitem__)
    return FAST_DISK


def _mount(path: Path, root: Path) -> tuple[str, str]:
    """Returns the file system and the source of the mount that a path lies in."""
    found, depth = ("", ""), 0
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/mountinfo").read_bytes()).splitlines():
            point = Path(line.split(" ")[4].replace("\\040", " "))
            if path.is_relative_to(point) and len(point.parts) >= depth:
                system, source, *_ = line.partition(" - ")[2].split(" ")
                found, depth = (system, source), len(point.parts)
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
