"""This measures the memory of a tree of processes, as it would be with nothing else running.

A plain proportional set size shrinks when other programs map the same libraries. So private and shared memory
count by it, but each mapped file counts once, at the most that any process of the tree has of it.
"""

from collections.abc import Sequence
from pathlib import Path

import psutil


def tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def allocated_bytes(processes: Sequence[psutil.Process]) -> int:
    lines = (
        line for each in processes for line in Path(f"/proc/{each.pid}/smaps_rollup").read_text().splitlines()
    )
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))


def mapped_file_bytes(processes: Sequence[psutil.Process]) -> int:
    """Returns the resident bytes of mapped files. They are slow to read, and slow to change."""
    files: dict[str, int] = {}
    for each in processes:
        for mapped in each.memory_maps():
            if mapped.path.startswith("/") and not mapped.path.startswith(("/memfd:", "/dev/")):
                files[mapped.path] = max(files.get(mapped.path, 0), mapped.rss - mapped.anonymous)
    return sum(files.values())
