"""Experts are swapped under micro-batches in flight, and the logits match torch's. The weights are random."""

import random
import time
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count, islice, product
from unittest import mock

import numpy as np
import pytest

from pipe.backends.backend import NeedsPool, Storage, Streaming, finish, forward
from pipe.backends.cuda import backend as cuda_backend
from pipe.backends.cuda import loading
from pipe.backends.cuda.device.driver import DriverError
from pipe.backends.cuda.vram_cache import VramCache
from pipe.backends.registry import open_backend
from pipe.backends.torch import ops as torch_ops
from pipe.backends.torch.backend import TorchBackend
from pipe.engine.local import run_locally
from pipe.experts import vram_policy
from pipe.experts.cache import CacheOwner
from pipe.experts.page_map import PageMap
from pipe.experts.profile import fingerprint, save_profile
from pipe.formats.io.direct import ReadPolicy
from pipe.models.registry import load_model
from pipe.program.batch import FULL, Capacity, Chunk
from pipe.program.rewrites import moe_layers, with_pool
from pipe.settings.sampling import SamplingParams
from pipe.worker.loading import page_map
from tests.support.emulator.driver import EmulatedDriver
from tests.support.gpu.stages import TOLERANCE, distance, paged, plan_on, whole_program
from tests.support.pipelines import PROMPT, answer_all
from tests.support.pools import served_client

FRAMES = 3
CAPACITY = Capacity(36, head_rows=4, kv_blocks=FRAMES, frames=FRAMES)
RESIDENT = {0: (0, 1), 1: (4, 2)}
SLOTS = 4
MOST_ERROR = 0.05  # of the largest logit


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    """The policy forgets within a few tokens, and swaps for any lead."""
    for name, value in {
        "USES_PER_HORIZON": 1,
        "MARGIN_USES": 0.01,
        "CAP_SHARE": 1,
        "IN_FLIGHT_SHARE": 1,
    }.items():
        monkeypatch.setattr(vram_policy, name, value)


@pytest.fixture(scope="module")
def expected(models):
    """Torch's logits and experts for the first tokens of sequences, where rounding cannot tip a route."""
    oracle, found, choose = TorchBackend(whole_program(models["granitemoe"]), CAPACITY), {}, torch_ops._choose
    for token in range(60):
        with mock.patch.object(torch_ops, "_choose", wraps=choose) as spy:
            logits = oracle.logits(forward(oracle, [Chunk([token], 0, {FULL: [0]})], []))[0].copy()
        merits = np.array([call.args[0][0].numpy() for call in spy.call_args_list])
        if np.diff(np.sort(merits))[:, -2].min() > 0.2:
            found[token] = (
                logits,
                {(layer, int(e)) for layer in range(2) for e in merits[layer].argsort()[-2:]},
            )
    return found


class Rig:
    """A GPU stage that shares both of its layers with a real pool."""

    def __init__(self, backend, vram_cache, ram, expected):
        self.backend, self.cache, self.ram, self._expected = backend, vram_cache, ram, expected
        self.tables, self.overlapped_swaps = vram_cache._tables, 0

    def errors(self, steps=16):
        """Yields each micro-batch's error. They take their steps in a random order, on changing subjects."""
        order, tokens = random.Random(0), list(self._expected)
        batches = ([tokens[step // 2 % len(tokens)]] * (1 + step % 2) for step in range(steps))
        active = {}
        while True:
            for frame in set(range(FRAMES)) - active.keys():
                if batch := next(batches, None):
                    work = self.backend.steps(frame, [Chunk(batch, 0, {FULL: [frame]})], [])
                    active[frame] = work, batch[0]
            if not active:
                return
            work, token = active[frame := order.choice(list(active))]
            before = len(self.tables.slots)
            try:
                if isinstance(need := next(work).need, NeedsPool):
                    need.mailbox.await_reply()
            except StopIteration as end:
                del active[frame]
                self.overlapped_swaps += len(self.tables.slots) < before and self.tables.in_flight > 0
                yield self.error(frame, end.value, token)

    def error(self, frame, outputs, token):
        """Every row is alike, since attention over one repeated token gives that token's value."""
        got, (logits, _) = self.backend.scored(frame), self._expected[token]
        got = self.backend.logits(outputs) if got is None else got
        return np.abs(got - logits).max() / np.abs(logits).max()

    def settle(self):
        """Lets every copy end, with no further use counted, and returns the experts in VRAM."""
        deadline = time.monotonic() + 20
        while len(self.tables.slots) < SLOTS and time.monotonic() < deadline:
            self.cache.record(np.zeros((2, 6), np.int32), 1)
            self.cache.start_copies()
            time.sleep(0.001)
            self.cache.admit()
        return set(self.tables.slots)

    def favour(self, *experts, tokens=8):
        uses = np.zeros((2, 6), np.int32)
        uses[tuple(zip(*experts, strict=True))] = tokens
        self.cache.record(uses, tokens)


@pytest.fixture
def rig(models, expected, monkeypatch):
    """`ram` is pinned, unpinned, exclusive (none to spare for VRAM's experts) or tiny."""

    @contextmanager
    def opened(gpu, ram="pinned", profile=None):
        whole, made = whole_program(models["granitemoe"]), []
        monkeypatch.setattr(
            cuda_backend, "VramCache", lambda *given: made.append(VramCache(*given)) or made[0]
        )
        pages, layers = PageMap([whole], RESIDENT), moe_layers(whole, RESIDENT)
        size = {"exclusive": pages.whole_bytes, "tiny": 2 * pages.smallest_bytes}.get(
            ram, pages.inclusive_bytes
        )
        streaming = None if ram == "unpinned" else Streaming(layers, dict.fromkeys(RESIDENT, 36), 36)
        with closing(CacheOwner(pages, size, ReadPolicy())) as owner:
            if ram != "tiny":
                owner.cache.fill()
            storage = Storage(ReadPolicy(), owner.cache, "off", streaming, adaptive=True, profile=profile)
            program = with_pool(whole, RESIDENT)
            with (
                served_client(layers, CAPACITY, owner.cache) as client,
                closing(open_backend("cuda", program, CAPACITY, "cuda:0", 1, int, storage, gpu)) as backend,
            ):
                backend.connect(client)
                yield Rig(backend, made[0], owner.cache, expected)

    return opened


@pytest.fixture(params=["whole graphs", "cut graphs"])
def graphs(request, monkeypatch):
    if request.param == "cut graphs":
        monkeypatch.setattr(loading, "flag_obstacle", lambda _: "a test says so")


@pytest.mark.every_seed
def test_logits_match_while_experts_are_swapped_under_micro_batches_in_flight(rig, gpus, graphs):
    with rig(gpus[0]) as stage:
        stage.cache._upload_in_pieces = None  # pinned pages need no staging
        assert max(stage.errors()) < MOST_ERROR
        assert len(stage.settle()) == len(set(stage.tables.slots.values())) == SLOTS
        assert stage.ram.stats().vram_copies >= 4 and stage.overlapped_swaps


@pytest.mark.parametrize("ram", ["unpinned", "exclusive", "tiny"])
def test_staged_copies_come_in_pieces_from_ram_or_the_file(rig, gpus, ram):
    with rig(gpus[0], ram) as stage:
        stage.cache._piece_bytes = 1000
        assert max(stage.errors()) < MOST_ERROR
        held = stage.settle()
        assert stage.ram.stats().vram_copies >= 3 and len(held) == SLOTS
        assert held == {(layer, e) for layer, row in stage.ram.in_vram().items() for e in np.flatnonzero(row)}


def errors_at_the_worst_moments(stage, expected):
    """Each token begins just after its experts enter VRAM, and they lose their slots before it ends."""
    for token, (_, experts) in list(expected.items())[:6]:
        stage.favour(*experts)
        stage.settle()
        work = stage.backend.steps(0, [Chunk([token], 0, {FULL: [0]})], [])
        while not stage.tables.in_flight:
            next(work)
        stage.favour(*[each for each in product(range(2), range(6)) if each not in experts][:SLOTS])
        stage.cache.start_copies()
        for _ in range(4):
            stage.cache.admit()
        yield stage.error(0, finish(work), token)
        stage.settle()


@pytest.mark.every_seed
def test_both_waits_suffice_and_dropping_either_is_caught(rig, gpus, graphs, drivers, expected):
    with rig(gpus[0]) as stage:
        assert max(islice(errors_at_the_worst_moments(stage, expected), 2)) < MOST_ERROR
        if not isinstance(drivers[0], EmulatedDriver):
            return  # a real GPU need not show a race
        for dropped in (
            mock.patch.object(stage.tables, "may_be_read", return_value=False),
            mock.patch.object(stage.cache, "_driver", mock.Mock(wraps=drivers[0], is_done=lambda _: True)),
        ):
            with dropped:
                assert not all(error < MOST_ERROR for error in errors_at_the_worst_moments(stage, expected))
                stage.settle()


def refusing(driver, method, refused):
    """A driver that refuses those calls of a method whose numbers are `refused`."""
    calls = count()

    def call(*arguments):
        if next(calls) in refused:
            raise DriverError("CUDA_ERROR_INVALID_VALUE")
        return getattr(driver, method)(*arguments)

    return mock.Mock(wraps=driver, **{method: call})


@pytest.mark.parametrize(
    ("ram", "method"), [("pinned", "upload"), ("pinned", "record"), ("unpinned", "upload")]
)
def test_a_refused_call_loses_no_slot_and_is_said_once(rig, emulated, drivers, capsys, ram, method):
    with rig(emulated[0], ram) as stage:
        stage.cache._driver = refusing(drivers[0], method, {1, 2, 6})
        assert max(stage.errors(10)) < MOST_ERROR
        assert len(stage.settle()) == len(set(stage.tables.slots.values())) == SLOTS
        assert stage.ram.stats().vram_copies
    assert capsys.readouterr().err.count("could not be copied into VRAM (CUDA_ERROR_INVALID_VALUE)") == 1


def test_unreadable_experts_stay_in_the_pool_and_cost_no_further_slot(rig, emulated, capsys):
    with rig(emulated[0], "unpinned") as stage:
        with (
            mock.patch.object(
                stage.ram, "peek", lambda *_: mock.MagicMock(**{"__enter__.return_value": None})
            ),
            mock.patch.object(stage.cache._files, "load", side_effect=OSError("bad sector")),
        ):
            stage.favour((0, 0), (0, 1), (1, 4), (1, 5))
            stage.cache.start_copies()
            stage.cache._thread.submit(int).result()
            assert max(stage.errors(12)) < MOST_ERROR
            assert set(stage.tables.slots) == {(0, 0), (0, 1), (1, 4)}
        stage.favour((0, 0), (0, 1), (1, 4), (1, 5))
        assert len(stage.settle()) == SLOTS
    assert capsys.readouterr().err.count("bad sector") == 1


def test_a_slot_moves_to_another_layer_and_only_copies_cost_driver_calls(rig, emulated, drivers):
    with rig(emulated[0]) as stage:
        stage.cache._driver = spy = mock.Mock(wraps=drivers[0])
        stage.favour(*stage.tables.slots)
        stage.cache.admit(), stage.cache.start_copies()
        assert spy.method_calls == []
        stage.favour(*(wanted := {(0, 0), (0, 1), (0, 5), (1, 4)}), tokens=30)
        assert stage.settle() == wanted
        calls = Counter(call[0] for call in spy.method_calls)
        assert calls.pop("is_done") and calls == {"upload": 3, "new_event": 1, "record": 1}


def test_the_bytes_copied_stay_under_the_cap(rig, emulated, monkeypatch):
    monkeypatch.setattr(vram_policy, "CAP_SHARE", 1 / 32)  # an eighth of an expert
    with rig(emulated[0]) as stage:
        assert max(stage.errors(16)) < MOST_ERROR
        assert 1 <= stage.ram.stats().vram_copies <= 24 / 8


def test_the_coldest_slots_are_lent_once_unread_and_refilled_after_their_last_use(rig, gpus, drivers):
    with rig(gpus[0]) as stage:
        driver, before = drivers[0], dict(stage.tables.slots)
        stage.favour(*before)
        stage.favour((0, 1), (1, 2))
        stage.tables.begin(stream := driver.new_stream(), 0)
        assert stage.cache.lend(1, 2) == []
        driver.await_stream(stream)
        stage.tables.end(0)
        lent = stage.cache.lend(1, 2)
        assert set(lent) == {before[0, 0], before[1, 4]} and set(stage.tables.slots) == {(0, 1), (1, 2)}
        for matrix in (matrix for slot in lent for matrix in slot):
            driver.zero(stream, matrix)
        driver.record(stream, last_use := driver.new_event())
        stage.cache.take_back(lent, last_use)
        assert stage.settle() == set(before)
        driver.await_stream(stream)
        with mock.patch.object(stage.cache, "record"):  # so that the refilled slots are the ones read
            assert max(stage.errors(8)) < MOST_ERROR


def adaptive_plan(checkpoint, gpus, adaptive=True, **settings):
    plan = plan_on(checkpoint, gpus, resident=(3, 1), stream_from=20, **{"experts": "pool"} | settings)
    return replace(plan, stages=tuple(replace(stage, adaptive=adaptive) for stage in plan.stages))


@pytest.mark.parametrize("small_ram", [False, True])
def test_two_stages_swap_while_three_sequences_decode(models, gpus, small_ram):
    checkpoint = models["granitemoe"]
    with run_locally(adaptive_plan(checkpoint, gpus, **paged(checkpoint) if small_ram else {})) as pipeline:
        assert distance(pipeline, checkpoint, (PROMPT[:22], PROMPT[5:9], PROMPT[30:33]), 8) < TOLERANCE
        assert pipeline.experts.stats().vram_copies >= 2


def test_a_frozen_set_repeats_its_bits_whatever_came_before(models, gpus):
    def answer(prompt):
        request = {
            "prompt": prompt,
            "max_tokens": 4,
            "logprobs": 5,
            "sampling": SamplingParams(temperature=0),
        }
        return answer_all(pipeline, [request])

    with run_locally(adaptive_plan(models["granitemoe"], gpus[:1], adaptive=False)) as pipeline:
        first, _, again = map(answer, (PROMPT[:34], [7] * 12, PROMPT[:34]))
        assert first == again and pipeline.stats().cached_tokens == 33
        assert pipeline.experts.stats().vram_hits and not pipeline.experts.stats().vram_copies


def test_a_profile_outweighs_the_first_tokens(models, emulated, monkeypatch, tmp_path):
    monkeypatch.setattr(vram_policy, "USES_PER_HORIZON", 100)
    checkpoint, profile = models["granitemoe"], tmp_path / "profile.json"
    uses = {layer: [0, 0, 900, 0, 0, 900] for layer in range(2)}
    save_profile(profile, "random", fingerprint(checkpoint, page_map(load_model(checkpoint))), uses)
    with run_locally(adaptive_plan(checkpoint, emulated[:1], profile=profile)) as pipeline:
        assert distance(pipeline, checkpoint, (PROMPT[:3],), 12) < TOLERANCE
        assert np.flatnonzero(pipeline.experts.in_vram()[0]).tolist() == [2, 5]
