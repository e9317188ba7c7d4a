"""This queues the launches of paged attention. See kernels/attention.cu."""

from pipe.backends.cuda.batch import VIEWS
from pipe.backends.cuda.device.driver import Buffer
from pipe.backends.cuda.fusion import FusedStep
from pipe.backends.cuda.jit import kernel_names
from pipe.backends.cuda.jit.kernel_names import WARP
from pipe.backends.cuda.launches.launcher import Launcher
from pipe.backends.cuda.sizes import DECODE_ROWS, ROW_INTS, cache_dim, splits
from pipe.program import ops
from pipe.program.batch import BLOCK_TOKENS
from pipe.units import ceil_div, round_up

_ATTENDING_WARPS, _MERGING_WARPS = 4, 8  # in a block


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
        _attend(launcher, op, step.query_rope, span.start, len(span))


def _attend(launcher: Launcher, op: ops.Attention, rope: ops.Rope | None, first: int, rows: int) -> None:
    assert launcher.frame.batch
    cache, batch, room = op.cache, launcher.frame.batch.part(4 * ROW_INTS * first), launcher.temporaries(op)
    group, shares = op.queries.width // cache.head_dim // cache.heads, splits(op, rows, launcher.capacity)
    # Rows of a prompt share warps. In a small batch they are mostly of different sequences, and do not.
    fewest, most = min(sizes := kernel_names.query_tiles(cache)), max(sizes)
    queries = fewest if rows <= DECODE_ROWS and group <= fewest else most
    row_slots = round_up(group, queries) if rows <= DECODE_ROWS else group
    launcher.launch(
        kernel_names.attend_kernel(cache, launcher.capacity, queries),
        (ceil_div(shares * ceil_div(rows * row_slots, queries), _ATTENDING_WARPS), cache.heads, 1),
        (WARP, _ATTENDING_WARPS, 1),
        *(
            room["partials"],
            room["softmaxes"],
            shares,
            launcher[op.queries].part(4 * first * op.queries.width),
        ),
        *(group, row_slots, cache.head_dim, *_rotation(launcher, rope, first), float(op.scale)),
        *(*_tiles(launcher, cache), cache.value_dim, batch, rows, VIEWS.index(cache.group)),
        shared=4 * _ATTENDING_WARPS * queries * (cache_dim(cache) + BLOCK_TOKENS),
    )
    launcher.launch(
        "merge_splits",
        (rows, ceil_div(op.out.width, WARP), 1),
        (WARP, min(shares, _MERGING_WARPS), 1),
        *launcher.activations(op.out).after(first * op.out.width),
        *(op.out.width, cache.value_dim, room["partials"], room["softmaxes"], shares),
        *(launcher.memory.vector(op.sinks), batch),
    )


def _tiles(launcher: Launcher, cache: ops.KvCache) -> tuple[Buffer, Buffer | None]:
    pools = launcher.memory.pools[cache]
    return pools[0], None if cache.latent_dim else pools[1]


def _rotation(launcher: Launcher, rope: ops.Rope | None, first_row: int) -> tuple[Buffer | None, int, int]:
    if not rope:
        return None, 0, 0
    return launcher[rope.angles].part(4 * first_row * rope.angles.width), rope.angles.width, int(rope.halves)
