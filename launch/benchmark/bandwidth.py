"""This measures the peak memory bandwidth of each stage's device."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from pipe.backends.cuda.device.discovery import survey_gpus
from pipe.formats.io.direct import DISK_BLOCK, aligned_bytes
from pipe.native.loader import load_kernels
from pipe.planning.plan import Plan, StagePlan

_BYTES = 512 << 20  # well past the caches
_STREAMS = (1, 2, 4, 8)  # a core reads faster from several places at once; how many is best differs
_ROUNDS = 2


def peak_bandwidths(plan: Plan) -> list[float | None]:
    """Returns the bytes per second of each stage alone, or None where they cannot be measured from here."""
    own = [
        int(stage.device.removeprefix("cuda:")) for stage in plan.stages if stage.gpu_uuid and not stage.host
    ]
    gpus = survey_gpus(own).gpus if own else []
    measured = {gpu.uuid: gpu.memory_bytes_per_second for gpu in gpus if not gpu.untimed}
    room = plan.home.ram_bytes - plan.home.process_bytes

    def peak(stage: StagePlan) -> float | None:
        if stage.host or stage.gpu_uuid:
            return measured.get(stage.gpu_uuid)
        return memory_bandwidth(stage.threads) if room >= _BYTES else None

    return [peak(stage) for stage in plan.stages]


@cache
def memory_bandwidth(threads: int) -> float:
    """Returns the bytes per second at which so many threads read RAM, in the best of several ways."""
    share = _BYTES // threads // DISK_BLOCK * DISK_BLOCK
    shares = list(aligned_bytes(share * threads).reshape(threads, -1))
    read = load_kernels().read_through
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda own: own.fill(1), shares))

        def seconds(streams: int) -> float:
            started = time.perf_counter()
            list(pool.map(read, shares, [streams] * threads))
            return time.perf_counter() - started

        return share * threads / min(map(seconds, _STREAMS * _ROUNDS))
