"""The cache by itself, driven with made-up routes."""

import json
import threading
from contextlib import closing

import numpy as np
import pytest

from pipe.errors import InputError
from pipe.experts.cache import CacheOwner, ExpertCache
from pipe.experts.page_map import PageMap, one_expert
from pipe.experts.prefetch import STEPS_BETWEEN_TRIALS, PrefetchChoice
from pipe.experts.profile import check_destination, fingerprint, load_profile, save_profile, warm
from pipe.formats.io.direct import READ_DELAY, ReadPolicy
from pipe.models.registry import load_model
from pipe.program.ops import Experts, Mlp, Projection, Value
from pipe.program.program import Program, Segment
from pipe.worker.loading import page_map
from tests.support.models.random_weights import random_moe, random_tensor, write_gguf

LAYERS, EXPERTS = 4, 64


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    rng = np.random.default_rng(0)
    tensors = {f"{n}": random_tensor(rng, "Q8_0", (EXPERTS, 37, 160)) for n in range(3 * LAYERS)}
    stacks = write_gguf(tmp_path_factory.mktemp("stacks") / "stacks.gguf", tensors).tensors
    mlps = [Mlp(*(Projection(stacks[f"{3 * layer + part}"]) for part in range(3))) for layer in range(LAYERS)]
    ops = tuple(Experts(Value(0, 1), Value(0, 1), Value(1, 8), mlp, layer) for layer, mlp in enumerate(mlps))
    return PageMap([Program(Segment((), ops, ()), None)])


def owner_of(pages, slots, **options):
    return closing(CacheOwner(pages, slots * pages.smallest_bytes, ReadPolicy(), **options))


def visit(cache, layer, experts, tokens=1):
    """Returns how many were hits."""
    before = cache.stats().hits
    list(cache.copies(layer, np.bincount(experts, minlength=EXPERTS).tolist(), tokens))
    return cache.stats().hits - before


def file_bytes(pages, layer, expert):
    parts = [one_expert(stack, expert) for stack in pages.layers[layer].stacks]
    return [np.fromfile(part.path, np.uint8, part.nbytes, offset=part.offset).tobytes() for part in parts]


@pytest.mark.parametrize("slots", [1, 3, 40])
def test_a_page_in_use_is_never_evicted(pages, monkeypatch, slots):
    monkeypatch.setenv(READ_DELAY, "300")
    verdicts = []

    def ask(seed):
        cache, rng = (
            ExpertCache.attach(pages, slots * pages.smallest_bytes, owner.address),
            np.random.default_rng(seed),
        )
        for _ in range(25):
            layer, uses = int(rng.integers(LAYERS)), (rng.permutation(EXPERTS) < 6).astype(int).tolist()
            for expert, parts in cache.copies(layer, uses, 1):
                verdicts.append([part.tobytes() for part in parts] == file_bytes(pages, layer, expert))

    with owner_of(pages, slots, shared=True) as owner:
        threads = [threading.Thread(target=ask, args=(seed,), daemon=True) for seed in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(120)
    assert verdicts == [True] * (4 * 25 * 6)


def test_one_read_serves_two_askers(pages, monkeypatch):
    monkeypatch.setenv(READ_DELAY, "200000")
    with owner_of(pages, 8) as owner:
        other = threading.Thread(target=visit, args=(owner.cache, 2, [9]))
        other.start()
        visit(owner.cache, 2, [9])
        other.join()
        stats = owner.cache.stats()
    assert (stats.hits, stats.misses, stats.bytes_read) == (1, 1, sum(pages.layers[2].part_bytes))


def test_a_cache_smaller_than_one_tokens_experts_still_hits(pages):
    """Each token uses 16 pages, 8 of them always the same. Least-recently-used would never hit."""
    rng = np.random.default_rng(0)
    with owner_of(pages, 13) as owner:
        hits = [
            sum(visit(owner.cache, layer, [0, 1, *(2 + rng.permutation(62)[:2])]) for layer in range(LAYERS))
            for _ in range(40)
        ]
    assert min(hits[10:]) >= 8


def test_a_prompt_does_not_flush_what_decode_keeps_using(pages):
    with owner_of(pages, 24) as owner:
        for _ in range(10):
            for layer in range(LAYERS):
                visit(owner.cache, layer, [60, 61, 62, 63])
        for _ in range(4):
            for layer in range(LAYERS):
                visit(owner.cache, layer, list(range(60)) * 8, tokens=120)
        assert [visit(owner.cache, layer, [60, 61, 62, 63]) for layer in range(LAYERS)] == [4] * LAYERS


def test_a_profile_warms_the_cache_and_pins_the_hottest(pages):
    uses = {layer: [0] * EXPERTS for layer in range(LAYERS)}
    uses[1][:10] = [100] + [33] * 9
    with owner_of(pages, 6) as owner:
        warm(owner.cache, uses)
        assert visit(owner.cache, 1, [0, 9]) == 2
        for step in range(300):
            visit(owner.cache, 1, [20 + step % 8, 30 + step % 8])
        assert (visit(owner.cache, 1, [0]), visit(owner.cache, 1, [9])) == (1, 0)


def test_closing_the_cache_ends_a_wait(pages):
    with owner_of(pages, 1) as owner:
        pass
    with pytest.raises(OSError, match="closed"):
        visit(owner.cache, 0, [1])


@pytest.fixture
def profile(moe, tmp_path):
    """A saved profile, and a function that loads it."""
    pages = page_map(load_model(moe))
    save_profile(
        tmp_path / "p.json", "moe", fingerprint(moe, pages), {n: [n, 1, 2, 3, 4, 5] for n in range(4)}
    )
    return tmp_path / "p.json", lambda checkpoint=moe: load_profile(tmp_path / "p.json", checkpoint, pages)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_reads_back_however_an_editor_saved_it(profile, encoding):
    path, load = profile
    path.write_bytes(
        json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode(encoding)
    )
    assert load() == {n: [n, 1, 2, 3, 4, 5] for n in range(4)}


def test_a_profile_serves_other_quantizations_but_no_other_model(profile, mixed, tmp_path):
    _, load = profile
    assert load(mixed) == load()
    router = random_tensor(np.random.default_rng(9), "F32", (6, 256))
    with pytest.raises(InputError, match=r"profile of another model \(moe\)"):
        load(random_moe(tmp_path / "other.gguf", tensors={"blk.0.ffn_gate_inp.weight": router}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version is 2"),
        ({"format": None}, "not an expert profile"),
        ({"uses": []}, "should hold an object"),
        ({"uses": {"0": [1] * 5}}, "layer 0 should have 6 counts"),
        ({"uses": {"0": [-1] * 6}}, "layer 0 should have 6 counts"),
    ],
)
def test_a_damaged_profile_is_refused(profile, change, cause):
    path, load = profile
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        load()


def test_saving_replaces_only_a_profile_of_the_same_model(profile, moe, tmp_path):
    pages = page_map(load_model(moe))
    check_destination(profile[0], moe, pages)
    save_profile(tmp_path / "other.json", "other", "0" * 64, {})
    for path in (moe.path, tmp_path, tmp_path / "other.json"):
        with pytest.raises(InputError, match="replaces only a profile of this model"):
            check_destination(path, moe, pages)
    with pytest.raises(InputError, match="not a folder"):
        check_destination(tmp_path / "absent" / "p.json", moe, pages)


def steps(choice, count, with_prediction, without):
    """Simulated steps that speed up as a warming cache would."""
    predictions = []
    for step in range(count):
        predictions.append(choice.predicts)
        choice.record((with_prediction if choice.predicts else without) * 0.97 ** min(step, 30))
    return predictions


def test_auto_prefetches_only_while_it_measures_a_gain():
    choice = PrefetchChoice("auto")
    assert all(steps(choice, 100, with_prediction=0.9, without=1)[20:])
    assert not any(steps(choice, STEPS_BETWEEN_TRIALS, with_prediction=1, without=1)[-50:])
    assert all(steps(PrefetchChoice("on"), 50, with_prediction=2, without=1))
    assert not any(steps(PrefetchChoice("off"), 50, with_prediction=0.5, without=1))


def test_resident_names_the_experts_that_are_in_memory(pages):
    with owner_of(pages, 3) as owner:
        visit(owner.cache, 2, [5, 9])
        held = {layer: np.flatnonzero(ready).tolist() for layer, ready in owner.cache.resident().items()}
        assert held == {0: [], 1: [], 2: [5, 9], 3: []}
        assert not owner.cache.holds_all
    with owner_of(pages, LAYERS * EXPERTS) as owner:
        assert owner.cache.holds_all


def test_a_small_cache_serves_a_layer_that_few_tokens_need(pages):
    """As when a stage keeps most of the layer's experts itself."""
    with owner_of(pages, 2) as owner:
        thread = threading.Thread(target=visit, args=(owner.cache, 0, [3, 7], 10), daemon=True)
        thread.start()
        thread.join(60)
        assert owner.cache.stats().misses == 2


def test_the_page_table_holds_a_whole_cache_of_many_experts(tmp_path):
    form = ("Q8_0", (4096, 1, 32))
    stack = write_gguf(tmp_path / "many.gguf", {"stack": random_tensor(np.random.default_rng(0), *form)})
    part, x = Projection(stack.tensors["stack"]), Value(0, 32)
    moe_layer = Experts(Value(2, 32), x, Value(1, 2), Mlp(part, part, part), layer=0)
    pages = PageMap([Program(Segment((), (moe_layer,), ()), None)])
    with closing(CacheOwner(pages, pages.whole_bytes, ReadPolicy(direct=False))) as owner:
        owner.cache.fill()
        assert owner.cache.resident() == {0: [True] * 4096}
