"""This queues the launches of paged attention. See kernels/attention.cu and flash_attention.cu."""

from pipe.backends.cuda.batch import VIEWS
from pipe.backends.cuda.device.driver import Argument, Buffer
from pipe.backends.cuda.fusion import FusedStep
from pipe.backends.cuda.jit import kernel_names
from pipe.backends.cuda.jit.kernel_names import WARP
from pipe.backends.cuda.launches.launcher import THREADS, Launcher
from pipe.backends.cuda.launches.shapes import (
    DECODE_ROWS,
    FLASH_WARPS,
    cache_dim,
    flash_grid,
    query_group,
    splits,
    suits_flash,
)
from pipe.backends.cuda.sizes import ROW_INTS
from pipe.program import ops
from pipe.program.batch import BLOCK_TOKENS
from pipe.units import ceil_div, round_up

_ATTENDING_WARPS = 4  # in a block
_MERGED_TOGETHER = 8  # splits that a thread reads at once


def enqueue(launcher: Launcher, op: ops.Attention, step: FusedStep) -> None:
    cache = op.cache
    launcher.launch(
        kernel_names.store_kernel(cache, launcher.capacity),
        (launcher.rows, cache.heads, len(launcher.memory.pools[cache])),
        (cache_dim(cache), 1, 1),
        *(*_tiles(launcher, cache), launcher[op.keys], launcher.optional(op.values), cache.head_dim),
        *(*_rotation(launcher, step.key_rope, 0), launcher.frame.batch, VIEWS.index(cache.group)),
    )
    for span in launcher.spans:
        on_tensor_cores = launcher.variant.tensor_cores and suits_flash(op, len(span))
        (_flash_attend if on_tensor_cores else _attend)(launcher, op, step.query_rope, span)


def _attend(launcher: Launcher, op: ops.Attention, rope: ops.Rope | None, span: range) -> None:
    cache, rows, room = op.cache, len(span), launcher.temporaries(op)
    group, shares = query_group(op), splits(op, rows, launcher.capacity)
    # Rows of a prompt share warps. In a small batch they are mostly of different sequences, and do not.
    fewest, most = min(sizes := kernel_names.query_tiles(cache)), max(sizes)
    queries = fewest if rows <= DECODE_ROWS and group <= fewest else most
    row_slots = round_up(group, queries) if rows <= DECODE_ROWS else group
    launcher.launch(
        kernel_names.attend_kernel(cache, launcher.capacity, queries),
        (ceil_div(shares * ceil_div(rows * row_slots, queries), _ATTENDING_WARPS), cache.heads, 1),
        (WARP, _ATTENDING_WARPS, 1),
        *(room["partials"], room["softmaxes"], shares, *_inputs(launcher, op, rope, span, row_slots)),
        shared=4 * _ATTENDING_WARPS * queries * (cache_dim(cache) + BLOCK_TOKENS),
    )
    _merge(launcher, op, span, room, shares)


def _flash_attend(launcher: Launcher, op: ops.Attention, rope: ops.Rope | None, span: range) -> None:
    row_slots, blocks, shares = flash_grid(op, len(span), launcher.capacity)
    room, out = launcher.temporaries(op), launcher.activations(op.out).after(span.start * op.out.width)
    # The merge also adds sinks and rounds. Only a long span's slots lie as its outputs do.
    merges = shares > 1 or op.sinks or out.codes or len(span) <= DECODE_ROWS
    launcher.launch(
        kernel_names.flash_kernel(op.cache, launcher.capacity),
        (blocks * shares, 1, 1),
        (FLASH_WARPS * WARP, 1, 1),
        *((room["partials"], room["softmaxes"]) if merges else (out.floats, None)),
        *(shares, *_inputs(launcher, op, rope, span, row_slots), op.cache.heads),
    )
    if merges:
        _merge(launcher, op, span, room, shares)


def _merge(launcher: Launcher, op: ops.Attention, span: range, room: dict[str, Buffer], shares: int) -> None:
    readers = min(ceil_div(shares, _MERGED_TOGETHER), THREADS // WARP)  # of one column
    columns = min(THREADS // WARP // readers, ceil_div(op.out.width, WARP)) * WARP
    launcher.launch(
        "merge_splits",
        (len(span), ceil_div(op.out.width, columns), 1),
        (columns, readers, 1),
        *launcher.activations(op.out).after(span.start * op.out.width),
        *(op.out.width, op.cache.value_dim, room["partials"], room["softmaxes"], shares),
        *(launcher.memory.vector(op.sinks), _rows(launcher, span)),
    )


def _inputs(
    launcher: Launcher, op: ops.Attention, rope: ops.Rope | None, span: range, row_slots: int
) -> tuple[Argument, ...]:
    """Returns the arguments that both kernels take after their outputs."""
    cache = op.cache
    return (
        *(
            launcher[op.queries].part(4 * span.start * op.queries.width),
            query_group(op),
            row_slots,
            cache.head_dim,
        ),
        *(*_rotation(launcher, rope, span.start), float(op.scale), *_tiles(launcher, cache), cache.value_dim),
        *(_rows(launcher, span), len(span), VIEWS.index(cache.group)),
    )


def _rows(launcher: Launcher, span: range) -> Buffer:
    assert launcher.frame.batch
    return launcher.frame.batch.part(4 * ROW_INTS * span.start)


def _tiles(launcher: Launcher, cache: ops.KvCache) -> tuple[Buffer, Buffer | None]:
    pools = launcher.memory.pools[cache]
    return pools[0], None if cache.latent_dim else pools[1]


def _rotation(launcher: Launcher, rope: ops.Rope | None, first_row: int) -> tuple[Buffer | None, int, int]:
    if not rope:
        return None, 0, 0
    return launcher[rope.angles].part(4 * first_row * rope.angles.width), rope.angles.width, int(rope.halves)
