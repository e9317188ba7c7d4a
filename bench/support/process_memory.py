"""This measures the memory of a tree of processes, as it would be with nothing else running.

A plain proportional set size shrinks when other programs map the same libraries. So private and shared memory
count by it, but each mapped file counts once, at the most that any process of the tree has of it.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_SAMPLE_SECONDS, _SAMPLES_PER_FILE_COUNT = 0.02, 25


@contextmanager
def sampling(pid: int) -> Iterator[list[int]]:
    """Yields a list that gets samples of the memory of a process and all below it."""
    samples, done = list[int](), threading.Event()

    def sample() -> None:
        files = 0
        while not done.wait(_SAMPLE_SECONDS):
            with suppress(psutil.Error, OSError):  # a process has just ended
                processes = tree(pid)
                files = files if len(samples) % _SAMPLES_PER_FILE_COUNT else mapped_file_bytes(processes)
                samples.append(files + allocated_bytes(processes))

    (thread := threading.Thread(target=sample, daemon=True)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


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
