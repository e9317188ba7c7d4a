"""A dry GPU takes every call and does no arithmetic, so models of any size run on it. Their text is noise.

It keeps only what steers the host and the pool: batches, pointer tables, routes and their counts.
"""

import ctypes
import mmap
from bisect import bisect_right
from functools import lru_cache, partial
from itertools import count

import numpy as np

from bench.support.random_routes import even_routes
from pipe.backends.cuda.device.driver import Buffer, DriverError, PinError, host_address
from pipe.backends.cuda.sizes import ROW_INTS
from pipe.experts.mailbox import LAYER, REPLIED, REQUESTED, ROWS
from pipe.planning.search.build_plan import HEAD_ROWS
from tests.support.emulator.driver import NOT_SUPPORTED

MAP_NORESERVE = 0x4000  # so only the pages that are written count
SMALL_BYTES = 64 << 10  # larger uploads are dropped, unless they are of integers
STEERING_KERNELS = ("route", "mask_route", "sort_pairs", "ask_pool", "fetch_words", "copy_word")


@lru_cache(1 << 12)
def view(buffer, dtype):
    memory = (ctypes.c_char * buffer.size).from_address(buffer.address)
    return np.frombuffer(memory, dtype, buffer.size // np.dtype(dtype).itemsize)


def batch_rows(batch, rows):
    """The fields of struct Row (kernels/batch.cuh)."""
    return view(batch, np.int32)[: rows * ROW_INTS].reshape(rows, ROW_INTS)


def route_rows(route, rows, used):
    return view(route, np.float32)[: rows * 2 * used].reshape(rows, 2 * used)


def split_route(route, rows, used, table):
    """Which of the chosen experts the pointer table has, and which it lacks. Padding is in neither."""
    chosen = route_rows(route, rows, used)[:, :used].astype(np.intp)
    present = view(table, np.uint64)[3 * chosen] != 0 if table else False
    return (chosen >= 0) & present, (chosen >= 0) > present


class DryDriver:
    """Every call takes effect at once. Logits are random.

    Routes are even, or replayed token after token from `routes`: (tokens, the stage's MoE layers, used).
    """

    def __init__(self, identity, pin_limit=None, has_flags=True, routes=None):
        self.identity, self.pinned, self._pin_starts, self._pin_limit = identity, {}, [], pin_limit
        self._has_flags, self._recorded, self._random = has_flags, routes, np.random.default_rng(0)
        self._free_bytes, self._allocations, self._handles = identity.total_bytes, {}, count(1)
        self._batches = {}  # by address: its tokens' places in the recording, and the next layer
        self._tokens = 0
        self._route_widths, self._filled = {}, set()

    def free_bytes(self):
        return self._free_bytes

    def allocate(self, size):
        if size > self._free_bytes:
            raise MemoryError(f"{size} bytes do not fit on the GPU, which has {self._free_bytes} free")
        self._free_bytes -= size
        memory = np.frombuffer(mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)
        self._allocations[host_address(memory)] = memory
        return Buffer(host_address(memory), size)

    def free(self, buffer):
        self._free_bytes += buffer.size
        del self._allocations[buffer.address]

    def pin(self, memory):
        total = memory.nbytes + sum(each.nbytes for each in self.pinned.values())
        if self._pin_limit is not None and total > self._pin_limit:
            raise PinError("CUDA_ERROR_OUT_OF_MEMORY")
        self.pinned[host_address(memory)] = memory
        self._pin_starts = sorted(self.pinned)

    def unpin(self, memory):
        self.pinned.pop(host_address(memory), None)
        self._pin_starts = sorted(self.pinned)

    def is_pinned(self, memory):
        before = bisect_right(self._pin_starts, start := host_address(memory))
        return any(start - at < self.pinned[at].nbytes for at in self._pin_starts[before - 1 : before])

    def map(self, memory):
        if not self.is_pinned(memory):
            raise PinError("only pinned memory can be mapped")
        return Buffer(host_address(memory), memory.nbytes)

    def new_stream(self):
        return next(self._handles)

    new_event = new_stream

    def wait_for_flag(self, stream, flag):
        """Only the clock really waits."""
        if not self._has_flags:
            raise DriverError(NOT_SUPPORTED)

    def load(self, source):
        return {name: name for name in source.kernels}

    def launch(self, stream, kernel, grid, block, arguments, shared_bytes=0):
        """Returns a function that makes the kernel's writes to mapped memory, if it has any."""
        return getattr(self, f"_{kernel}")(grid, *arguments) if kernel in STEERING_KERNELS else None

    def upload(self, stream, target, source):
        if source.nbytes <= SMALL_BYTES or (source.dtype.kind in "iu" and source.itemsize > 1):
            ctypes.memmove(target.part(0, source.nbytes).address, host_address(source), source.nbytes)
            self._batches.pop(target.address, None)

    def download(self, stream, target, source):
        if target.dtype.kind in "iu" or target.shape[1:] == (self._route_widths.get(source.address),):
            ctypes.memmove(host_address(target), source.part(0, target.nbytes).address, target.nbytes)
        elif len(target) <= HEAD_ROWS:
            self._fill_once(target)

    def zero(self, stream, target):
        if target.size <= SMALL_BYTES:
            ctypes.memset(target.address, 0, target.size)

    def capture(self, stream, enqueue):
        enqueue()
        return next(self._handles)

    def is_done(self, event):
        return True

    def _ignore(self, *arguments):
        pass

    record = wait = await_event = await_stream = copy = matmul = replay = close = _ignore

    def _fill_once(self, target):
        """Equal logits would take the sampler far longer than real ones, and zeros might spare the pool."""
        if (place := (host_address(target), target.size)) not in self._filled:
            self._filled.add(place)
            target[...] = np.random.default_rng(0).standard_normal(target.shape)

    def _route(self, grid, out, used, logits, experts, batch, *rest):
        is_token, route, uses = batch_rows(batch, grid[0])[:, 2] > 0, route_rows(out, grid[0], used), rest[-1]
        if self._recorded is None:
            chosen = even_routes(grid[0], used, experts, self._random)[:, :used].astype(np.intp)
        else:
            chosen = self._replay(batch, is_token)
        route[:, :used], route[:, used:] = np.where(is_token[:, None], chosen, -1), 1 / used
        self._route_widths[out.address] = 2 * used
        if uses:
            view(uses, np.int32)[:experts] += np.bincount(chosen[is_token].ravel(), minlength=experts)

    def _replay(self, batch, is_token):
        if batch.address not in self._batches:
            self._batches[batch.address] = (
                (self._tokens + np.arange(len(is_token))) % len(self._recorded),
                count(),
            )
            self._tokens += np.count_nonzero(is_token)
        places, layers = self._batches[batch.address]
        return self._recorded[places, next(layers)]

    def _mask_route(self, grid, out, route, used, table, experts):
        route_rows(out, grid[0], used)[:] = _misses(route, grid[0], used, table)
        self._route_widths[out.address] = 2 * used

    def _sort_pairs(self, grid, order, tiles, tile_count, tile_tokens, rows, route, used, table, experts):
        """In place of the tiles, it notes the pairs of each expert that has any. The rest are zero."""
        chosen = route_rows(route, rows, used)[:, :used][split_route(route, rows, used, table)[0]]
        counts, noted = np.unique(chosen, return_counts=True)[1], view(tiles, np.int32)
        noted[:] = 0
        noted[: len(counts)] = counts

    def _ask_pool(self, grid, header, sent_x, sent_route, missed, x, width, route, used, table, *rest):
        _, layer, rows = rest
        misses = _misses(route, rows, used, table)
        missing_rows = np.nonzero(misses[:, :used] >= 0)[0]
        sent = int(missing_rows[-1]) + 1 if len(missing_rows) else 0
        self._fill_once(view(sent_x, np.float32)[: sent * width])
        words, target = view(header, np.uint32), route_rows(sent_route, rows, used)

        def ask():
            """Returns the number of uses that the pool is to compute."""
            target[:] = misses
            words[LAYER], words[ROWS], words[REPLIED] = layer, sent, not sent
            if sent:
                words[REQUESTED] = 1
            return len(missing_rows)

        return ask

    def _fetch_words(self, grid, target, source, words):
        ctypes.memmove(target.address, source.address, 4 * words)

    def _copy_word(self, grid, target, source):
        return partial(np.copyto, view(target, np.uint32), view(source, np.uint32))


def _misses(route, rows, used, table):
    masked = route_rows(route, rows, used).copy()
    masked[:, :used][split_route(route, rows, used, table)[0]] = -1
    return masked
