"""This counts the driver calls and waits of one micro-batch on a GPU, and times its Python. It needs no GPU.

The model is a full-size shape without weights, in one stage with its head. The calls go to a null driver.
A lone chunk replays a graph. With --direct, one row is another sequence's, so each kernel is launched.
With --vram, the planner places the experts, and the VRAM cache follows made-up uses whose favourites drift.
"""

import argparse
import json
import mmap
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from bench.support.models.random_files import write_shaped
from bench.support.models.shaped import MODELS
from bench.support.null_driver import NullDriver
from bench.support.report import note
from launch.output.terminal import table
from pipe.backends.backend import RESIDENT, NeedsGpu, NeedsPool, Storage
from pipe.backends.cuda.backend import CudaBackend
from pipe.backends.cuda.device.discovery import with_watchdog
from pipe.backends.cuda.device.driver import Buffer, Event, HostMemory, Stream
from pipe.backends.cuda.device.pinning import Pins
from pipe.backends.cuda.embedding import after_embedding
from pipe.backends.cuda.jit.variants import STANDARD
from pipe.backends.cuda.sizes import gpu_tensors
from pipe.backends.cuda.upload import allocate_weights
from pipe.backends.cuda.vram_cache import VramCache
from pipe.errors import InputError
from pipe.experts.cache import ExpertCache
from pipe.experts.page_map import PageMap
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.io.direct import Bytes
from pipe.models.registry import load_model
from pipe.planning.hardware.measured import cpu_name
from pipe.planning.planner import make_plan
from pipe.program.batch import RECURRENT, Capacity, Chunk, blocks_for
from pipe.program.ops import Experts
from pipe.program.rewrites import Resident, moe_layers, stage_program
from pipe.protocol.sizes import size_mailboxes
from pipe.settings import MAX_MICRO_BATCH, Settings
from pipe.units import parse_size
from tests.support.emulator.dry import MAP_NORESERVE
from tests.support.hardware import host
from tests.support.pools import reply_with_zeros, unserved_client

_MOST_DEPTH, _MOST_ROUNDS = 1 << 20, 1000
_MADE_UP_TOKENS, _TOKENS_OF_A_SUBJECT = 1200, 300
_KINDS = {
    "launches": ("cuLaunchKernel",),
    "graphs": ("cuGraphLaunch",),
    "cublas_calls": ("cublasGemmEx",),
    "copies": ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"),
    "waits": ("cuEventSynchronize", "cuStreamSynchronize", "cuEventQuery"),
}


class _CountingDriver(NullDriver):
    """This null driver also answers the download of the experts' use counts, in a graph too."""

    def __init__(self) -> None:
        super().__init__()
        self._uses: Iterator[np.ndarray] = iter(())
        self._counts: HostMemory | None = None
        self._counted_on = Stream(0)

    def route_like_text(self, layers: int, op: Experts, rows: int) -> None:
        """Makes up uses in which a few experts of each layer are hot, and others take over in turn."""
        random, totals = np.random.default_rng(0), []
        for token in range(_MADE_UP_TOKENS):
            if token % _TOKENS_OF_A_SUBJECT == 0:
                favour = random.normal(0, 1.5, (layers, op.count))
            choice_scores = favour + random.gumbel(size=favour.shape)
            chosen = choice_scores >= np.sort(choice_scores)[:, -op.used, None]
            totals.append(rows * chosen.astype(np.int32))
        self._uses = cycle(totals)

    def download(self, stream: Stream, target: HostMemory, source: Buffer) -> None:
        super().download(stream, target, source)
        if target.dtype == np.int32:
            self._counts, self._counted_on = target, stream

    def record(self, stream: Stream, event: Event) -> None:
        super().record(stream, event)
        if self._counts is not None and stream == self._counted_on:
            self._counts[:] = next(self._uses)


class _FullCache(ExpertCache):
    """This stands in for a RAM cache that holds every expert in pinned memory. They all share one page."""

    def __init__(self, pages: PageMap, pins: Pins) -> None:
        untouched = mmap.mmap(-1, pages.arena_bytes(pages.inclusive_bytes), mmap.MAP_PRIVATE | MAP_NORESERVE)
        super().__init__(pages, pages.inclusive_bytes, np.frombuffer(untouched, np.uint8))
        self.table.initialize()
        self._page = pins.take(max(pages.pages))

    @contextmanager
    def peek(self, layer: int, expert: int) -> Iterator[list[Bytes]]:
        yield [self._page[:size] for size in self.pages.layers[layer].part_bytes]


def _planned(checkpoint: Checkpoint, vram: int) -> Resident:
    plan = make_plan(checkpoint, Settings(devices="cuda:0", context=8192), [host(vram, ram=1 << 40)])
    if len(plan.stages) > 1 or not plan.fits:
        raise InputError("--vram is too small for the dense layers")
    return plan.stages[0].resident


def micro_batch(driver: _CountingDriver, flags: argparse.Namespace, open_: ExitStack) -> Callable[[], None]:
    """Returns a function that runs a micro-batch as a stage would. The pool answers at once."""
    path, rows = Path(open_.enter_context(TemporaryDirectory())) / "sparse.gguf", flags.rows
    write_shaped(path, replace(MODELS[flags.shape].shape(), vocabulary=None), sparse=True)
    model = load_model(open_gguf(path))
    whole = model.record(range(model.layer_count))
    layers = moe_layers(whole, range(model.layer_count))
    resident: Resident = {op.layer: () for op in layers[: flags.pooled]}
    if flags.vram:
        resident = _planned(model.checkpoint, parse_size(flags.vram, "--vram"))
    program = after_embedding(stage_program(whole, resident, bool(resident), False))
    blocks = blocks_for(flags.depth + rows)
    capacity = Capacity(rows, head_rows=1, kv_blocks=blocks, window_blocks=blocks, sequences=2)
    watched, storage = with_watchdog(driver), RESIDENT
    pins, weights = Pins(watched, note), allocate_weights(watched, gpu_tensors(program, ()))
    if program.shared_layers:
        storage = Storage(RESIDENT.reads, _FullCache(PageMap([whole], resident), pins), adaptive=True)
        driver.route_like_text(len(moe_layers(program, range(model.layer_count))), layers[0], rows)
    backend = CudaBackend(watched, pins, program, capacity, STANDARD, storage, weights, note, not flags.cut)
    open_.callback(backend.close)
    if resident:
        backend.connect(open_.enter_context(unserved_client(size_mailboxes(layers[0], capacity)))[0])
    streams = [pins.take(4 * rows * x.width).view(np.float32).reshape(rows, -1) for x in program.body.inputs]
    tables = {group: list(range(blocks)) for group in program.state_groups}
    counts = (1, rows - 1) if flags.direct else (rows,)
    chunks = [
        Chunk([0] * count, flags.depth, tables | {RECURRENT: [number]}) for number, count in enumerate(counts)
    ]

    def run() -> None:
        steps = backend.steps(0, chunks, streams)
        try:
            while True:
                match next(steps).need:
                    case NeedsPool(mailbox) if mailbox.is_open():
                        reply_with_zeros(mailbox)
                    case NeedsGpu(_, wait) if wait:
                        wait(())
        except StopIteration as end:
            if backend.scored(0) is None:
                backend.logits([stream.take([rows - 1], 0) for stream in end.value])

    return run


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    """Returns the calls of the round with the fewest, and its time beside the VRAM cache's copies.

    Those are given apart, as averages: the calls that they add, and the time to start and to admit them.
    """

    def timed(method: Callable[[VramCache], None]) -> Callable[[VramCache], None]:
        def timing(cache: VramCache) -> None:
            start = time.perf_counter()
            method(cache)
            copying[-1] += time.perf_counter() - start

        return timing

    driver, seconds, copying, rounds = _CountingDriver(), [], [0.0], []
    with ExitStack() as open_:
        for name in ("start_copies", "admit"):
            open_.enter_context(patch.object(VramCache, name, timed(getattr(VramCache, name))))
        run = micro_batch(driver, flags, open_)
        for _ in range(_TOKENS_OF_A_SUBJECT if flags.vram else 1):  # captures graphs, and fills the cache
            run()
        for _ in range(flags.rounds):
            driver.take_calls()
            copying.append(0.0)
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start - copying[-1])
            rounds.append(driver.take_calls())
    calls = min(rounds, key=Counter.total)
    return {
        "shape": flags.shape,
        "rows": flags.rows,
        "driver_calls": calls.total(),
        **{kind: sum(calls[name] for name in names) for kind, names in _KINDS.items()},
        "host_ms": round(1e3 * median(seconds), 3),
        "mean_host_ms": round(1e3 * mean(seconds), 3),
        "cache_calls": round(mean(each.total() for each in rounds) - calls.total(), 1),
        "cache_ms": round(1e3 * mean(copying[1:]), 3),
        "cpu": cpu_name(),
        "calls": dict(calls),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_host_time", description=__doc__)
    parser.add_argument("shape", choices=MODELS)
    parser.add_argument("--rows", type=int, default=1, help="tokens of one sequence (default: 1)")
    parser.add_argument("--depth", type=int, default=0, help="tokens that are in the KV cache already")
    placement = parser.add_mutually_exclusive_group()
    placement.add_argument(
        "--pooled", type=int, default=0, metavar="N", help="layers that are all the pool's"
    )
    placement.add_argument("--vram", metavar="SIZE", help="place the experts as pipe would")
    parser.add_argument("--direct", action="store_true", help="as when another sequence decodes beside it")
    parser.add_argument("--cut", action="store_true", help="as on a GPU that cannot wait for a flag")
    parser.add_argument("--rounds", type=int, help="host_ms is their median (default: 600 for one row, or 5)")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    shape = MODELS[args.shape]
    if args.rounds is None:
        args.rounds = 2 * _TOKENS_OF_A_SUBJECT if args.rows == 1 else 5
    for flag, value, least, most in (
        ("--rows", args.rows, 1, MAX_MICRO_BATCH),
        ("--depth", args.depth, 0, _MOST_DEPTH),
        ("--pooled", args.pooled, 0, shape.layers // shape.moe_period if shape.experts else 0),
        ("--rounds", args.rounds, 1, _MOST_ROUNDS),
    ):
        if not least <= value <= most:
            parser.error(f"{flag} must be from {least} to {most} for {args.shape}, not {value}")
    try:
        figures = measure(args)
    except InputError as error:
        parser.error(str(error))
    print(json.dumps(figures) if args.json else table([row for row in figures.items() if row[0] != "calls"]))


if __name__ == "__main__":
    main()
