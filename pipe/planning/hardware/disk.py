"""A host's copy of the model, and the kind of disk that it lies on. Nothing is timed."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipe.formats.io.direct import FileStamp, direct_refusal

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "9p", "drvfs", "ceph", "fuse.sshfs", "fuse.rclone")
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


@dataclass(frozen=True)
class ModelFiles:
    stamps: tuple[FileStamp, ...]  # of each shard, in order
    direct_refusal: str | None = None  # why they cannot be read around the page cache
    disk: str = FAST_DISK


def probe_files(shards: Sequence[Path], root: Path = Path("/")) -> ModelFiles:
    stamps = tuple(FileStamp.of(path) for path in shards)
    return ModelFiles(stamps, direct_refusal(shards), _disk_kind(shards[0].stat().st_dev, root))


def _disk_kind(device: int, root: Path) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(OSError):
        for mount in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.split()[2] == number and mount.partition(" - ")[2].startswith(_NETWORK_FILE_SYSTEMS):
                return "a network or shared folder"
    with suppress(OSError):
        disk = (root / "sys/dev/block" / number).resolve(strict=True)
        disk = disk.parent if (disk / "partition").exists() else disk
        buses = {part.rstrip("0123456789") for part in disk.parts}
        # Virtual disks call themselves rotational whatever lies beneath, so only these buses are believed.
        if "usb" in buses:
            return "a USB disk"
        if "mmcblk" in buses:
            return "a memory card"
        if "ata" in buses:
            return (
                "a spinning disk" if (disk / "queue/rotational").read_text().strip() == "1" else "a SATA SSD"
            )
    return FAST_DISK
