"""This counts the driver calls and waits of one micro-batch on a GPU, and times its Python. It needs no GPU.

The model is a full-size shape without weights, in one stage with its head. The calls go to a null driver.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

from bench.support.models.random_files import header_only
from bench.support.models.shaped import MODELS
from bench.support.null_driver import NullDriver
from bench.support.report import note
from launch.benchmark.results import cpu_name
from launch.output.terminal import table
from pipe.backends.backend import RESIDENT, NeedsExpertReply, Rows
from pipe.backends.cuda.backend import CudaBackend
from pipe.backends.cuda.device.discovery import with_watchdog
from pipe.backends.cuda.device.pinning import Pins
from pipe.backends.cuda.embedding import after_embedding
from pipe.backends.cuda.jit.sources import PLAIN
from pipe.backends.cuda.sizes import gpu_tensors
from pipe.backends.cuda.upload import allocate_weights
from pipe.models.registry import load_model
from pipe.program.batch import Capacity, Chunk, blocks_for
from pipe.program.rewrites import moe_layers, stage_program
from pipe.settings import MAX_MICRO_BATCH

_MOST_DEPTH, _MOST_ROUNDS = 1 << 20, 1000
_KINDS = {
    "launches": ("cuLaunchKernel",),
    "graphs": ("cuGraphLaunch",),
    "cublas_calls": ("cublasGemmEx",),
    "copies": ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"),
    "waits": ("cuEventSynchronize", "cuStreamSynchronize"),
}


def micro_batch(driver: NullDriver, shape: str, rows: int, depth: int, pooled: int) -> Callable[[], None]:
    """Returns a function that runs a micro-batch.

    The pool answers at once for the first `pooled` MoE layers.
    """
    model = load_model(header_only(MODELS[shape].shape()))
    whole = model.record(range(model.layer_count))
    resident = {op.layer: () for op in moe_layers(whole, range(model.layer_count))[:pooled]}
    program = after_embedding(stage_program(whole, resident, bool(resident), False))
    blocks = blocks_for(depth + rows)
    capacity = Capacity(micro_batch_tokens=rows, head_rows=1, kv_blocks=blocks, window_blocks=blocks)
    watched = with_watchdog(driver)
    pins, weights = Pins(watched, note), allocate_weights(watched, gpu_tensors(program, ()))
    backend = CudaBackend(watched, pins, program, capacity, PLAIN, RESIDENT, weights, note)
    streams = [pins.take(4 * rows * x.width).view(np.float32).reshape(rows, -1) for x in program.body.inputs]
    chunks = [Chunk([0] * rows, depth, {group: list(range(blocks)) for group in program.state_groups})]

    def run() -> None:
        steps = backend.steps(0, chunks, streams)
        answer: Rows | None = None
        try:
            while True:
                answer = streams[0] if isinstance(steps.send(answer).need, NeedsExpertReply) else None
        except StopIteration as end:
            backend.logits([stream.take([rows - 1], 0) for stream in end.value])

    return run


def measure(shape: str, rows: int, depth: int = 0, pooled: int = 0, rounds: int = 5) -> dict[str, Any]:
    driver = NullDriver()
    run = micro_batch(driver, shape, rows, depth, pooled)
    run()  # captures its graphs
    seconds, calls = [], Counter[str]()
    for _ in range(rounds):
        driver.take_calls()
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
        calls = calls or driver.take_calls()
    return {
        "shape": shape,
        "rows": rows,
        "driver_calls": calls.total(),
        **{kind: sum(calls[name] for name in names) for kind, names in _KINDS.items()},
        "host_ms": round(1e3 * median(seconds), 3),
        "cpu": cpu_name(),
        "calls": dict(calls),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_host_time", description=__doc__)
    parser.add_argument("shape", choices=MODELS)
    parser.add_argument("--rows", type=int, default=1, help="tokens of one sequence (default: 1)")
    parser.add_argument("--depth", type=int, default=0, help="tokens that are in the KV cache already")
    parser.add_argument("--pooled", type=int, default=0, metavar="N", help="layers that ask the pool")
    parser.add_argument("--rounds", type=int, default=5, help="host_ms is their median (default: 5)")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    shape = MODELS[args.shape]
    for flag, value, least, most in (
        ("--rows", args.rows, 1, MAX_MICRO_BATCH),
        ("--depth", args.depth, 0, _MOST_DEPTH),
        ("--pooled", args.pooled, 0, shape.layers // shape.moe_period if shape.experts else 0),
        ("--rounds", args.rounds, 1, _MOST_ROUNDS),
    ):
        if not least <= value <= most:
            parser.error(f"{flag} must be from {least} to {most} for {args.shape}, not {value}")
    figures = measure(args.shape, args.rows, args.depth, args.pooled, args.rounds)
    print(json.dumps(figures) if args.json else table([row for row in figures.items() if row[0] != "calls"]))


if __name__ == "__main__":
    main()
