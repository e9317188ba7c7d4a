"""This times how fast the CPU reads RAM, and how fast the kernels multiply."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from pipe.formats.io.direct import DISK_BLOCK, Bytes, aligned_bytes
from pipe.formats.quants import quant_type
from pipe.native.loader import load_kernels

READ_BYTES = 512 << 20  # well past the caches
_STREAMS = (1, 2, 4, 8)  # a core reads faster from several places at once; how many is best differs
_ROUNDS = 3
_TOKENS, _WIDTH = 512, 2048
_MATMUL_SECONDS = 0.4  # a core's speed swings from one moment to the next


def physical_cores(root: Path = Path("/")) -> list[set[int]]:
    """Returns the cores that this process may use, each as its hardware threads."""
    cores = defaultdict(set)
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        cores[siblings.read_text() if os.access(siblings, os.R_OK) else str(cpu)].add(cpu)
    return list(cores.values())


def memory_bandwidth(threads: int, size: int = READ_BYTES) -> float:
    """Returns the bytes per second at which so many threads read RAM, in the best of several ways."""
    share = size // threads // DISK_BLOCK * DISK_BLOCK
    shares = list(aligned_bytes(share * threads).reshape(threads, -1))
    read_through, cores = load_kernels().read_through, physical_cores()

    def on_each(work: Callable[[Bytes], object]) -> float:
        def on_own_core(number: int) -> None:
            os.sched_setaffinity(0, cores[number % len(cores)])  # Linux is slow to spread short bursts
            work(shares[number])

        started = time.perf_counter()
        list(pool.map(on_own_core, range(threads)))
        return time.perf_counter() - started

    def seconds(streams: int) -> float:
        return on_each(lambda own: read_through(own, streams))

    with ThreadPoolExecutor(threads) as pool:
        on_each(lambda own: own.fill(1))
        return share * threads / min(map(seconds, _STREAMS * _ROUNDS))


def multiply_adds_per_second(weight_type: str, threads: int) -> float:
    """Returns the rate that each of so many threads keeps up in a prefill's matmul of this weight type."""
    kernels = load_kernels()
    weights = aligned_bytes(quant_type(weight_type).nbytes(_WIDTH**2))
    weights.fill(0x3C)  # as a float16, about 1: no slow subnormal numbers
    floats = aligned_bytes(4 * _TOKENS * 2 * _WIDTH).view(np.float32)
    floats.fill(1)
    matmul, matrix = kernels.Segment(), kernels.Matrix(weight_type, weights, None, 1, _WIDTH, _WIDTH)
    matmul.linears([kernels.Value(_WIDTH, _WIDTH)], kernels.Value(0, _WIDTH), [matrix])
    runner = kernels.Runner(kernels.ThreadPool(threads), floats, aligned_bytes(floats.nbytes))
    ends = [time.perf_counter()]
    while ends[-1] < ends[0] + _MATMUL_SECONDS:
        matmul.run(runner, kernels.Batch(_TOKENS))
        ends.append(time.perf_counter())
    return _TOKENS * _WIDTH**2 / threads / float(np.median(np.diff(ends)))
