"""This module loads a stage on its GPU: on the CUDA kernels if they prove sound there, or else on torch."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from pipe.backends.backend import Backend, OnLoaded, Storage
from pipe.backends.cuda.backend import CUT_GRAPHS, CudaBackend
from pipe.backends.cuda.device.autotune import has_mma
from pipe.backends.cuda.device.discovery import USE_CPU, machine, open_driver, torch_device, with_watchdog
from pipe.backends.cuda.device.driver import Driver, DriverError
from pipe.backends.cuda.device.flags import flag_obstacle
from pipe.backends.cuda.device.pinning import Pins, Warn
from pipe.backends.cuda.device.wsl_spill import spill_warning
from pipe.backends.cuda.embedding import HostEmbedding, after_embedding, embeds_of
from pipe.backends.cuda.executor import LEAST_FREE_BYTES
from pipe.backends.cuda.selfcheck import at_load
from pipe.backends.cuda.sizes import driver_bytes, footprint, gpu_tensors
from pipe.backends.cuda.upload import upload_weights
from pipe.backends.torch import sizes as torch_sizes
from pipe.program.batch import Capacity
from pipe.program.ops import Experts
from pipe.program.program import Program
from pipe.units import format_size

FALLBACK = "THE CUDA KERNELS CANNOT BE USED"


def check_kernels(program: Program, capacity: Capacity, gpu: int | str, streamed: Sequence[Experts]) -> None:
    """Runs the check that `open_on_gpu` would, which then reports whatever is wrong."""
    with suppress(DriverError), closing(with_watchdog(open_driver(gpu))) as driver:
        variant = machine().arithmetic(driver).variant
        at_load.check_ahead(at_load.Trial(driver.identity, program, capacity, variant, tuple(streamed)))


def open_on_gpu(
    program: Program, capacity: Capacity, label: str, gpu: int | str, on_loaded: OnLoaded, storage: Storage
) -> Backend:
    """Loads a stage on the GPU that the user calls `label`. Raises MemoryError if it does not fit."""
    warn = partial(_warn, label)
    with ExitStack() as on_failure:
        driver = with_watchdog(open_driver(gpu))
        on_failure.callback(driver.close)
        free = driver.free_bytes()
        needed = footprint(program, capacity, storage.streamed).total - driver_bytes(storage.streamed)
        if free < needed:
            raise MemoryError(
                f"{label} is out of memory: the stage needs {format_size(needed)} and {format_size(free)} "
                "are free. Has another program taken some since planning? nvidia-smi lists them"
            )
        try:
            backend = _on_kernels(driver, program, capacity, on_loaded, storage, warn)
        except DriverError as error:
            driver.close()
            warn(f"{FALLBACK}: {error}")
            backend = _on_torch(program, capacity, label, gpu, free, on_loaded, storage)
        for embed in reversed(embeds_of(program)):
            counted = embed.table in gpu_tensors(program, ())  # as the head's
            backend = HostEmbedding(
                backend, embed, capacity, (lambda _: None) if counted else on_loaded, storage
            )
        on_failure.pop_all()
    return backend


def _on_kernels(
    driver: Driver, program: Program, capacity: Capacity, on_loaded: OnLoaded, storage: Storage, warn: Warn
) -> Backend:
    arithmetic = machine().arithmetic(driver)
    if has_mma(driver) and not arithmetic.variant.tensor_cores:
        warn(
            f"its tensor cores are throttled, busy or missing ({arithmetic.matmul_flops / 1e12:.1f} "
            "TFLOP/s), so prompts run on the plain CUDA kernels. They are timed again at each start"
        )
    trial = at_load.Trial(driver.identity, program, capacity, arithmetic.variant, storage.streamed)
    variant = at_load.choose_variant(trial, warn)
    if obstacle := flag_obstacle(driver) if len(program.body.subgraphs) > 1 else None:
        warn(f"its graphs cannot wait for the expert pool ({obstacle}), {CUT_GRAPHS}")
    tensors, pins = gpu_tensors(program, storage.streamed), Pins(driver, warn)
    weights = upload_weights(driver, pins, tensors, storage.reads, on_loaded)
    backend = CudaBackend(driver, pins, program, capacity, variant, storage, weights, warn, not obstacle)
    if (left := driver.free_bytes()) < LEAST_FREE_BYTES:
        warn(
            f"only {format_size(left)} are free after loading, so it may run out of memory; "
            "a smaller -c leaves more"
        )
    if spilled := spill_warning(driver, backend.buffers):
        warn(spilled)
    return backend


def _on_torch(
    program: Program,
    capacity: Capacity,
    label: str,
    gpu: int | str,
    free: int,
    on_loaded: OnLoaded,
    storage: Storage,
) -> Backend:
    from torch import OutOfMemoryError

    from pipe.backends.torch.backend import TorchBackend

    rest = after_embedding(program)
    needed = torch_sizes.footprint(rest, capacity).total
    no_room = MemoryError(
        f"its kernels cannot be used, and the torch back end does not fit in their place: it needs about "
        f"{format_size(needed)} and {format_size(free)} are free. --backend torch plans for it; {USE_CPU}"
    )
    if needed > free:
        raise no_room
    _warn(
        label,
        f"this stage runs on the torch back end instead, MANY TIMES SLOWER, in about {format_size(needed)}. "
        f"Please report this, with the output of `pipe selftest --devices {label}`",
    )
    try:
        return TorchBackend(rest, capacity, torch_device(gpu), 1, on_loaded, storage)
    except OutOfMemoryError as error:
        raise no_room from error


def _warn(label: str, text: str) -> None:
    """Prints a warning. It bypasses logging, since only what an actor prints reaches the user."""
    print(f"WARNING: {label}: {text}", file=sys.stderr, flush=True)
