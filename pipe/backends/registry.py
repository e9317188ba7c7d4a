"""The registry finds back ends by name. Only opening the torch back end imports torch."""

from collections.abc import Sequence

import numpy as np

from pipe.backends.backend import Backend, Footprint, OnLoaded, Storage
from pipe.backends.cpu import sizes as cpu_sizes
from pipe.backends.cuda import sizes as cuda_sizes
from pipe.backends.cuda.device.discovery import torch_device
from pipe.backends.torch import sizes as torch_sizes
from pipe.errors import InputError
from pipe.formats.io.reads import read_into
from pipe.program.batch import Capacity
from pipe.program.ops import Embed, Experts, Route
from pipe.program.program import Program


def footprint(name: str, program: Program, capacity: Capacity, streamed: Sequence[Experts] = ()) -> Footprint:
    """Returns the memory that a program takes.

    `streamed` is that of Storage. Only the cuda back end streams.
    """
    if name == "cuda":
        return cuda_sizes.footprint(program, capacity, streamed)
    return {"cpu": cpu_sizes, "torch": torch_sizes}[name].footprint(program, capacity)


def check_backend(
    name: str, program: Program, capacity: Capacity, device: str, streamed: Sequence[Experts], gpu: str = ""
) -> None:
    """Does the part of `open_backend` that needs RAM which no plan counts, so that it can come first."""
    if name == "cuda":
        from pipe.backends.cuda.loading import check_kernels

        check_kernels(program, capacity, _which(device, gpu), streamed)


def open_backend(
    name: str,
    program: Program,
    capacity: Capacity,
    device: str,
    threads: int,
    on_loaded: OnLoaded,
    storage: Storage,
    gpu: str = "",
    beside: Backend | None = None,
) -> Backend:
    """Loads a program. It uses the threads of any back end `beside` it, with which it must take turns."""
    _check_given_experts(program)
    which = _which(device, gpu)
    if name == "cuda":
        from pipe.backends.cuda.loading import open_on_gpu

        return open_on_gpu(program, capacity, device, which, on_loaded, storage)
    if name == "torch":
        from pipe.backends.torch.backend import TorchBackend

        device = device if device == "cpu" else torch_device(which)
        return TorchBackend(program, capacity, device, threads, on_loaded, storage)
    from pipe.backends.cpu.backend import CpuBackend

    return CpuBackend(program, capacity, threads, on_loaded, storage, beside)


def _check_given_experts(program: Program) -> None:
    """Refuses a table of experts by token id that names one which does not exist."""
    counts = {op.chosen: op.logits.width for op in program.body.ops if isinstance(op, Route)}
    for op in program.body.ops:
        if isinstance(op, Embed) and (count := counts.get(op.out)):
            read_into(op.table, experts := np.empty(op.table.shape, "<i4"))
            if len(wrong := np.argwhere((experts < 0) | (experts >= count))):
                token, rank = wrong[0]
                raise InputError(
                    f"{op.table.path}: {op.table.name} gives token {token} the expert "
                    f"{experts[token, rank]}, but there are only those from 0 to {count - 1}"
                )


def _which(device: str, gpu: str) -> int | str:
    """Returns the UUID `gpu`, which means the same in every process, or without one the N of cuda:N."""
    return gpu or int(device.partition(":")[2] or 0)
