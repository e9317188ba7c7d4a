"""This measures the disk's direct-read bandwidth, with plain system calls on the model's own file."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipe.formats.io.direct import DISK_BLOCK, aligned_bytes

DEPTHS = (4, 8, 16)  # reads in flight
_BYTES_PER_TRIAL = 1 << 30


def bandwidth(path: Path, read_bytes: int, seed: int = 0) -> float:
    """Returns the bytes per second of reads of one size at random places, at the best queue depth."""
    return max(_trial(path, read_bytes - read_bytes % DISK_BLOCK, depth, seed) for depth in DEPTHS)


def _trial(path: Path, size: int, depth: int, seed: int) -> float:
    generator = random.Random(seed * 100 + depth)
    blocks = (path.stat().st_size - size) // DISK_BLOCK
    offsets = [generator.randrange(blocks) * DISK_BLOCK for _ in range(_BYTES_PER_TRIAL // size)]
    memory = aligned_bytes(max(depth * size, 32 << 20))  # enough for huge pages, as the cache has
    memory.fill(0)
    buffers = memory[: depth * size].reshape(depth, size)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(lane: int) -> int:
        return sum(os.preadv(descriptor, [buffers[lane].data], offset) for offset in offsets[lane::depth])

    try:
        with ThreadPoolExecutor(depth) as threads:
            started = time.perf_counter()
            return sum(threads.map(read, range(depth))) / (time.perf_counter() - started)
    finally:
        os.close(descriptor)
