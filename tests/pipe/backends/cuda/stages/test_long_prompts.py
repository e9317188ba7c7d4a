"""Long prompts copy experts ahead of their routes, into borrowed slots too. The weights are random."""

import random
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from functools import cache

import numpy as np
import pytest

from pipe.backends.backend import NeedsPool, Storage, Streaming, forward
from pipe.backends.cuda import sizes
from pipe.backends.cuda.device import pinning
from pipe.backends.cuda.device.driver import DriverError
from pipe.backends.cuda.slab_ring import SlabRing
from pipe.backends.cuda.vram_cache import VramCache
from pipe.backends.registry import open_backend
from pipe.backends.torch.backend import TorchBackend
from pipe.experts.cache import CacheOwner, ExpertCache
from pipe.experts.page_map import PageMap
from pipe.formats.io.direct import ReadPolicy
from pipe.program.batch import FULL, Capacity, Chunk
from pipe.program.rewrites import moe_layers, with_pool
from tests.support.emulator.driver import EmulatedDriver
from tests.support.gpu.stages import random_small, whole_program
from tests.support.pipelines import PROMPT
from tests.support.pools import served_client

FRAMES, LAYERS, USED = 3, 4, 2
CAPACITY = Capacity(36, head_rows=36, kv_blocks=2 * FRAMES, frames=FRAMES)
RESIDENT = {0: (0, 1), 1: (4, 2), 2: (5,), 3: ()}
SLOTS = 5
LONGEST, LONG, SHORT, DECODED = 36, 25, 9, 2  # rows. All but the last are streamed
MOST_ERROR = 0.05  # of the largest logit


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The second layer's slots are too small for the others' experts, and its experts fit in theirs."""
    path = tmp_path_factory.mktemp("long") / "moe.gguf"
    return whole_program(random_small(path, "granitemoe", downs=("F16", "Q8_0", "F16", "F16")))


def chunks(rows, frame=0):
    return [Chunk(PROMPT[:rows], 0, {FULL: [2 * frame, 2 * frame + 1]})]


@cache
def torch_logits(whole, rows):
    oracle = TorchBackend(whole, CAPACITY)
    return oracle.logits(forward(oracle, chunks(rows), [])).copy()


class Stage:
    """This is a GPU stage with a real pool. `loans` has the number of slots in each loan."""

    def __init__(self, whole, backend, ram, loans):
        self.whole, self.backend, self.ram, self.loans = whole, backend, ram, loans
        self.tables, self.ring = backend._rest._tables, backend._rest._streamer._ring

    @property
    def slots(self):
        return len(self.tables.slots)

    def error(self, *lengths, seed=0, frames=FRAMES):
        """Runs micro-batches whose steps come in a random order, and returns the worst one's error."""
        order, waiting, active, errors = random.Random(seed), list(lengths), {}, []
        while waiting or active:
            for frame in sorted(set(range(frames)) - active.keys())[: len(waiting)]:
                rows = waiting.pop(0)
                active[frame] = rows, self.backend.steps(frame, chunks(rows, frame), [])
            rows, steps = active[frame := order.choice(list(active))]
            try:
                if isinstance(need := next(steps).need, NeedsPool):
                    need.mailbox.await_reply()
            except StopIteration as end:
                del active[frame]
                expected = torch_logits(self.whole, rows)
                by_row = np.abs(self.backend.logits(end.value) - expected).max(1) / np.abs(expected).max()
                # Rounding now and then tips a close choice of experts.
                errors.append(np.quantile(np.nan_to_num(by_row, nan=1), 0.75, method="lower"))
        return max(errors)

    def decode_until_full(self):
        deadline = time.monotonic() + 30
        while self.slots < SLOTS:
            assert self.error(DECODED) < MOST_ERROR and time.monotonic() < deadline


@pytest.fixture
def stage(whole, monkeypatch):
    """Each slab holds one expert, so a layer's missing ones need two slots beside the ring's own slabs."""
    loans, lend = [], VramCache.lend

    def noting(*arguments):
        loans.extend([len(lent)] if (lent := lend(*arguments)) else [])
        return lent

    monkeypatch.setattr(VramCache, "lend", noting)
    monkeypatch.setattr(sizes, "MOST_SLAB_BYTES", 1)
    monkeypatch.setattr(pinning, "PIECE_BYTES", 1)

    @contextmanager
    def opened(gpu, pinned=1, adaptive=True, holds_all=True):
        pages, layers = PageMap([whole], RESIDENT, frozen=not adaptive), moe_layers(whole, RESIDENT)
        budget = pages.inclusive_bytes if adaptive and holds_all else pages.whole_bytes
        with closing(CacheOwner(pages, budget, ReadPolicy())) as owner:
            owner.cache.fill()
            streaming = Streaming(layers, dict.fromkeys(RESIDENT, SHORT), SHORT, int(pinned * budget))
            storage = Storage(ReadPolicy(), owner.cache, "off", streaming, adaptive=adaptive)
            program = with_pool(whole, RESIDENT)
            with (
                served_client(layers, CAPACITY, owner.cache) as client,
                closing(open_backend("cuda", program, CAPACITY, "cuda:0", 1, int, storage, gpu)) as backend,
            ):
                backend.connect(client)
                yield Stage(whole, backend, owner.cache, loans)

    return opened


@pytest.fixture
def copied(monkeypatch):
    """The experts that went into each slab that was computed on, by layer."""
    found, release = Counter(), SlabRing.release

    def noting(ring, slab, stream):
        found.update((slab.layer, expert) for expert in slab.experts)
        release(ring, slab, stream)

    monkeypatch.setattr(SlabRing, "release", noting)
    return found


@pytest.mark.every_seed
def test_prompts_match_torch_in_borrowed_slots_beside_decoding(stage, gpus, request):
    with stage(gpus[0]) as own:
        lengths = DECODED, LONGEST, LONG, DECODED, SHORT
        assert own.error(*lengths, seed=request.node.name) < MOST_ERROR
        assert sum(own.loans) == 2
        own.decode_until_full()


@pytest.mark.parametrize(
    "options", [{"pinned": 0.5}, {"pinned": 0}, {"adaptive": False}, {"holds_all": False}], ids=str
)
def test_nothing_is_borrowed_that_would_not_pay_or_is_frozen(stage, gpus, options):
    with stage(gpus[0], **options) as own:
        assert own.error(LONG, DECODED, LONG) < MOST_ERROR and not own.loans


@pytest.mark.parametrize(
    ("rows", "options", "ahead"),
    [(LONG, {}, True), (LONG, {"pinned": 0}, True), (SHORT, {}, False), (LONG, {"holds_all": False}, False)],
)
def test_only_a_long_prompt_copies_before_its_route_and_only_from_ram(stage, emulated, rows, options, ahead):
    with stage(emulated[0], **options) as own:
        steps = own.backend.steps(0, chunks(rows), [])
        next(steps), next(steps)  # the first layer's route is on its way
        assert bool(own.ring.filled()) == ahead


def test_each_missing_expert_is_copied_once_and_each_use_counts_once(stage, emulated, copied):
    with stage(emulated[0]) as own:
        steps = own.backend.steps(0, chunks(LONGEST), [])
        next(steps)
        in_vram = set(own.tables.slots)
        list(steps)
        assert len(in_vram) == SLOTS - 2
        assert copied == Counter({(layer, expert) for layer in RESIDENT for expert in range(6)} - in_vram)
        assert [sum(uses) for uses in own.ram.uses().values()] == [LONGEST * USED] * LAYERS
        stats, uses = own.ram.stats(), own.ram.uses()
        assert stats.vram_hits == sum(bool(uses[layer][expert]) for layer, expert in in_vram)
        assert stats.hits == sum(bool(uses[layer][expert]) for layer, expert in copied) and not stats.misses


def test_slots_stay_borrowed_between_chunks_and_come_back_after_the_last(stage, emulated):
    with stage(emulated[0]) as own:
        assert own.error(LONG, *[DECODED] * FRAMES, LONG, frames=1) < MOST_ERROR
        assert own.loans == [2] and own.slots <= SLOTS - 2
        own.decode_until_full()
        assert own.error(LONG) < MOST_ERROR and own.loans == [2, 2]


def test_slots_come_back_after_a_failure(stage, emulated, monkeypatch):
    def failing(*_):
        raise OSError("bad sector")

    with stage(emulated[0]) as own:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="bad sector"):
            patch.setattr(ExpertCache, "waves", failing)
            own.error(LONG)
        assert own.loans == [2] and not own.ring.filled()
        own.decode_until_full()
        assert own.error(LONG) < MOST_ERROR


@pytest.mark.parametrize(
    ("method", "caller"), [("wait", None), ("wait", "take"), ("wait", "compute"), ("await_event", "send")]
)
def test_a_removed_wait_is_caught(stage, emulated, monkeypatch, method, caller):
    """These come before a slab's reuse, before its use, and before a small upload's buffer is reused."""
    original, error = getattr(EmulatedDriver, method), 1

    def without(driver, *arguments):
        if sys._getframe(2).f_code.co_name != caller:  # past the watchdog's wrapper
            original(driver, *arguments)

    monkeypatch.setattr(EmulatedDriver, method, without)
    # With many of those buffers the host seldom waits, and so the streams can drift apart.
    monkeypatch.setattr(sizes, "SMALL_UPLOADS", 2 if caller == "send" else 64)
    with suppress(DriverError), stage(emulated[0]) as own:
        error = max(own.error(LONGEST) for _ in range(3))  # one order of the streams may do little harm
    assert (error < MOST_ERROR) == (caller is None)
