"""This child process of `discovery.survey_gpus` prints a line of JSON for each step and finding."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

from pipe.backends.cuda.device.autotune import ASSUMED_ARITHMETIC
from pipe.backends.cuda.device.discovery import Gpu, machine
from pipe.backends.cuda.device.driver import DriverError, Identity
from pipe.backends.cuda.device.measure import ASSUMED_RATES
from pipe.backends.cuda.device.pinning import PinLimit
from pipe.backends.cuda.device.wsl_spill import under_wsl

_WSL_LIMIT = PinLimit(8 << 30, "under WSL2, pinning more can make later allocations fail")

_Reports = Iterator[dict[str, Any]]


def _survey(indices: list[int] | None, first: int, free_ram: int) -> _Reports:
    yield {"step": "starting NVIDIA's driver"}
    try:
        identities = machine().identities()
    except DriverError as error:
        yield {"absence": str(error)}
        return
    yield {"absence": _absence(len(identities))}
    for index, identity in enumerate(identities):
        if index >= first and (indices is None or index in indices):
            yield from ({"index": index} | report for report in _try(index, identity, free_ram))


def _try(index: int, identity: Identity, free_ram: int) -> _Reports:
    try:
        yield {"step": "loading torch and NVRTC from disk"}
        if obstacle := machine().obstacle(identity):
            yield {"obstacle": obstacle}
        else:
            yield from _examine(index, identity, free_ram)
    except MemoryError:
        yield {"obstacle": "other programs have filled its memory. nvidia-smi lists them"}
    except DriverError as error:
        yield {"obstacle": str(error)}


def _examine(index: int, identity: Identity, free_ram: int) -> _Reports:
    yield {"step": "opening it"}
    with closing(machine().open_gpu(index, identity)) as driver:
        free_bytes = driver.free_bytes()
        context_bytes = machine().context_bytes(index, driver)
        free_bytes = min(free_bytes + context_bytes, identity.total_bytes)
        rates, arithmetic, untimed = ASSUMED_RATES, ASSUMED_ARITHMETIC, ""
        try:
            yield {"step": "timing its memory"}
            rates = machine().rates(driver)
            yield {"step": "timing its arithmetic"}
            arithmetic = machine().arithmetic(driver)
        except DriverError as error:  # the torch back end may still run on it
            untimed = str(error)
        yield {"step": "pinning memory"}
        limit = machine().pin_limit(driver, free_ram)
        if limit.most_bytes is None and under_wsl():
            limit = _WSL_LIMIT
        yield {"step": "closing it"}
    names = index, identity.name, identity.uuid, identity.capability
    sizes = free_bytes, identity.total_bytes, context_bytes
    speeds = *rates, arithmetic.matmul_flops, arithmetic.dot_ops, arithmetic.float_flops
    yield {"card": asdict(Gpu(*names, *sizes, *speeds, arithmetic.variant.tensor_cores, *limit, untimed))}


def _absence(count: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    under = "" if visible is None else f" under CUDA_VISIBLE_DEVICES={visible}"
    if count < 2:
        return f"{'only cuda:0' if count else 'no GPU'} is visible{under}"
    return f"only cuda:0 to cuda:{count - 1} are visible{under}"


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as reports:
        os.dup2(2, 1)  # whatever a library prints is no report
        for found in _survey(*json.loads(sys.argv[1])):
            print(json.dumps(found), file=reports, flush=True)
        print("null", file=reports)
