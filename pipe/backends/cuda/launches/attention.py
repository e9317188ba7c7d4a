"""This queues the launches of paged attention. See kernels/attention.cu and those named like it."""

from pipe.backends.cuda.batch import VIEWS
from pipe.backends.cuda.device.driver import Argument, Buffer
from pipe.backends.cuda.fusion import FusedStep
from pipe.backends.cuda.jit import kernel_names
from pipe.backends.cuda.jit.kernel_names import WARP
from pipe.backends.cuda.launches.launcher import THREADS, Launcher
from pipe.backends.cuda.launches.shapes import (
    DECODE_ROWS,
    FLASH_WARPS,
    SCORED_ROWS,
    cache_dim,
    flash_grid,
    most_groups,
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
_SCORING_THREADS, _SCORING_BLOCKS = 128, 1024  # of an indexer; so many blocks fill the largest GPUs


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


def enqueue_sparse(launcher: Launcher, op: ops.SparseAttention) -> None:
    cache, group, room = op.cache, query_group(op), launcher.temporaries(op)
    own = _store_rows(launcher, cache, op.keys, op.values)
    compressed = None
    if op.compressed and op.compressed_cache:
        compressed = _store_rows(launcher, op.compressed_cache, op.compressed)
    (queries,) = kernel_names.query_tiles(cache)
    for span in launcher.spans:
        shares = splits(op, len(span), launcher.capacity)
        launcher.launch(
            kernel_names.attend_kernel(cache, launcher.capacity, queries),
            (ceil_div(len(span) * shares * ceil_div(group, queries), _ATTENDING_WARPS), cache.heads, 1),
            (WARP, _ATTENDING_WARPS, 1),
            *(room["partials"], room["softmaxes"], shares, _from_row(launcher, op.queries, span), group),
            *(cache.head_dim, float(op.scale), own, compressed, int(bool(cache.latent_dim)), cache.value_dim),
            *(op.ratio, _from_row(launcher, op.selection, span), op.selection.width if op.selection else 0),
            *(_rows(launcher, span), len(span), VIEWS.index(cache.group)),
            shared=_attending_bytes(cache, queries),
        )
        _merge(launcher, op, span, room, shares)


def enqueue_indexer(launcher: Launcher, op: ops.Indexer) -> None:
    cache, groups = op.cache, most_groups(op, launcher.capacity)
    keys, scores = _store_rows(launcher, cache, op.keys), launcher.temporaries(op)["scores"]
    for first in range(0, launcher.rows, SCORED_ROWS):
        span = range(launcher.rows)[first : first + SCORED_ROWS]
        launcher.launch(
            kernel_names.score_kernel(cache, launcher.capacity),
            (len(span), min(ceil_div(groups, _SCORING_THREADS), _SCORING_BLOCKS // len(span)), 1),
            (_SCORING_THREADS, 1, 1),
            *(scores, groups, op.out.width, _from_row(launcher, op.queries, span)),
            *(op.queries.width // cache.head_dim, cache.head_dim, _from_row(launcher, op.weights, span)),
            *(keys, cache.ratio, _rows(launcher, span)),
        )
        launcher.launch(
            *("select_groups", (len(span), 1, 1), (THREADS, 1, 1), _from_row(launcher, op.out, span)),
            *(op.out.width, scores, groups, cache.ratio, _rows(launcher, span)),
        )


def _store_rows(
    launcher: Launcher, cache: ops.SparseCache, keys: ops.Value, values: ops.Value | None = None
) -> Buffer:
    """Returns the cache's memory."""
    (pool,) = launcher.memory.pools[cache]
    launcher.launch(
        kernel_names.store_kernel(cache, launcher.capacity),
        (launcher.rows, cache.heads, 2 if values else 1),
        (cache_dim(cache), 1, 1),
        *(pool, launcher[keys], launcher.optional(values), cache.head_dim, cache.ratio),
        *(launcher.frame.batch, VIEWS.index(cache.group)),
    )
    return pool


def _attending_bytes(cache: ops.KvCache, queries: int) -> int:
    return 4 * _ATTENDING_WARPS * queries * (cache_dim(cache) + BLOCK_TOKENS)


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
        shared=_attending_bytes(cache, queries),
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


def _merge(
    launcher: Launcher, op: ops.AnyAttention, span: range, room: dict[str, Buffer], shares: int
) -> None:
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
            _from_row(launcher, op.queries, span),
            query_group(op),
            row_slots,
            cache.head_dim,
        ),
        *(*_rotation(launcher, rope, span.start), float(op.scale), *_tiles(launcher, cache), cache.value_dim),
        *(_rows(launcher, span), len(span), VIEWS.index(cache.group)),
    )


def _from_row(launcher: Launcher, value: ops.Value | None, span: range) -> Buffer | None:
    return value and launcher[value].part(4 * span.start * value.width)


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
