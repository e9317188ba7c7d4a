import tracemalloc

import numpy as np
import pytest
import torch
import transformers

from pipe.errors import InputError
from pipe.native.loader import load_kernels
from pipe.program.batch import Chunk
from pipe.protocol.messages import NO_TOKEN, MicroBatch, SampleRequest, pack_sampling
from pipe.settings.sampling import SamplingParams
from pipe.worker.sampler import _chunks_not_finite, sample_token, token_logprobs

LOGITS = np.random.default_rng(3).normal(0, 1.5, 24).astype(np.float32)
RECENT = [int(LOGITS.argmax()), int(LOGITS.argmin()), 4, 4]
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 7}


def draw(position=0, logits=LOGITS, recent=(), banned=(), logprobs=None, biases=(), allowed=None, **sampling):
    mask = (
        None if allowed is None else sum(1 << token for token in allowed).to_bytes(4, "little").rstrip(b"\0")
    )
    request = SampleRequest(
        0,
        position,
        pack_sampling(SamplingParams(**NEUTRAL | sampling)),
        list(recent),
        list(banned),
        logprobs,
        biases,
        mask,
    )
    return sample_token(logits, request)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"repeat_penalty": 2.0},
        {"top_k": 10, "top_p": 0.9, "min_p": 0.1, "temperature": 2.0, "repeat_penalty": 1.3},
    ],
)
def test_draws_follow_the_distribution_of_transformers(changes):
    wanted = SamplingParams(**NEUTRAL | changes)
    scores = torch.tensor(LOGITS)[None]
    for step in (
        transformers.RepetitionPenaltyLogitsProcessor(wanted.repeat_penalty),
        transformers.TopKLogitsWarper(wanted.top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(wanted.top_p),
        transformers.MinPLogitsWarper(wanted.min_p),
        transformers.TemperatureLogitsWarper(wanted.temperature),
    ):
        scores = step(torch.tensor([RECENT]), scores)
    expected = scores.softmax(1)[0].numpy()
    tokens = [draw(position, recent=RECENT, **changes).token for position in range(3000)]
    shares = np.bincount(tokens, minlength=len(LOGITS)) / len(tokens)
    assert not shares[expected == 0].any()
    assert shares[expected > 0.005].all()
    np.testing.assert_allclose(shares, expected, atol=0.025)


def test_presence_counts_once_and_frequency_each_time():
    logits = np.array([3.0, 2.5, 0.0], np.float32)

    def best(**penalty):
        return draw(logits=logits, recent=[0, 0], temperature=0, **penalty).token

    assert [best(presence_penalty=0.4), best(presence_penalty=0.6)] == [0, 1]
    assert [best(frequency_penalty=0.2), best(frequency_penalty=0.3)] == [0, 1]


def test_seed_and_position_decide_the_draw():
    def tokens(seed):
        return [draw(position, seed=seed).token for position in range(30)]

    assert tokens(1) == tokens(1) != tokens(2)


@pytest.mark.parametrize("extreme", [{"temperature": 1e-320}, {"top_p": 0.0}, {"min_p": 1.0}, {"top_k": 1}])
def test_extreme_settings_leave_the_best_token(extreme):
    assert {draw(position, **extreme).token for position in range(20)} == {LOGITS.argmax()}


def test_logprobs_are_taken_before_any_transform():
    order = np.argsort(-LOGITS).tolist()
    sample = draw(banned=order[:1], logprobs=3, temperature=0)
    expected = torch.tensor(LOGITS).log_softmax(0).tolist()
    assert sample.token == order[1]
    assert sample.logprob == pytest.approx(expected[order[1]], abs=1e-6)
    assert sample.top_logprobs == [(token, pytest.approx(expected[token], abs=1e-6)) for token in order[:3]]


def test_logits_that_are_not_numbers_give_no_token():
    assert draw(logits=np.array([1, np.nan, 2], np.float32)) is None


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1.5},
        {"top_p": 1.1},
        {"top_k": 1.5},
        {"min_p": float("nan")},
        {"seed": "1"},
        {"seed": True},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        SamplingParams(**bad)


def test_the_files_values_are_the_defaults():
    metadata = {
        "general.sampling.temp": 1.0,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.5,
    }
    assert SamplingParams.from_metadata(metadata) == SamplingParams(
        temperature=1.0, top_k=20, repeat_penalty=1.5
    )
    with pytest.raises(InputError, match=r"general\.sampling"):
        SamplingParams.from_metadata({"general.sampling.top_p": 7.0})


def test_biases_and_a_mask_give_the_distribution_of_transformers():
    biases, allowed = [(3, 2.0), (9, -1.0), (17, -np.inf)], [1, 3, 8, 9, 17, 20]
    scores = torch.tensor(LOGITS)[None]
    for step in (
        transformers.SequenceBiasLogitsProcessor({(token,): bias for token, bias in biases}),
        transformers.SuppressTokensLogitsProcessor([token for token in range(24) if token not in allowed]),
    ):
        scores = step(torch.tensor([[0]]), scores)
    drawn = [draw(position, biases=biases, allowed=allowed).token for position in range(3000)]
    assert set(drawn) <= set(allowed) - {17}
    np.testing.assert_allclose(np.bincount(drawn, minlength=24) / 3000, scores[0].softmax(0), atol=0.03)


def test_a_ban_yields_only_to_a_mask_that_allows_nothing_else():
    best = int(LOGITS.argmax())
    assert draw(banned=[best], allowed=[best, 0], temperature=0).token == 0
    assert draw(banned=[best], allowed=[best]).token == best


@pytest.mark.parametrize(
    "limits", [{"allowed": []}, {"allowed": [2], "biases": [(2, -np.inf)]}, {"banned": range(24)}]
)
def test_no_token_is_picked_when_none_is_left(limits):
    assert draw(**limits, logprobs=1).token == NO_TOKEN


def test_reported_log_probabilities_ignore_biases_and_masks():
    sample = draw(biases=[(5, 50.0)], allowed=[5, 6], logprobs=2)
    assert sample == (5, *token_logprobs(LOGITS, 5, 2)[:2])
    assert sample.logprob == pytest.approx(float(torch.tensor(LOGITS).log_softmax(0)[5]), abs=1e-5)


@pytest.mark.parametrize("count", [1, 40, 128])
def test_the_best_of_a_large_vocabulary_are_those_of_a_full_sort(count):
    logits = np.random.default_rng(count).normal(0, 3, 20_011).round(1).astype(np.float32)
    logits[-1] = 20  # in no group
    top = [token for token, _ in token_logprobs(logits, 0, count).top_logprobs]
    assert top == np.argsort(-logits, kind="stable")[:count].tolist()


def by_a_full_sort(logits, top_p, min_p, temperature):
    """The tokens in the order of the draw, and the running share of each, in float64."""
    order = np.argsort(-logits, kind="stable") if top_p < 1 else np.arange(len(logits))
    gaps = logits[order].astype(np.float64) - logits.max()
    mass = np.exp(gaps)
    kept = (mass >= min_p) & ((mass.cumsum() - mass < top_p * mass.sum()) | (top_p == 1))
    shares = np.exp(gaps[kept] / temperature).cumsum()
    return order[kept].tolist(), shares / shares[-1]


@pytest.mark.parametrize("spread", [0, 0.01, 1, 4, 30])
@pytest.mark.parametrize(
    ("top_p", "min_p", "temperature"), [(0.95, 0, 0.8), (0.5, 0.05, 1), (0.999, 0, 5), (1, 0, 1), (1, 0.1, 2)]
)
def test_a_draw_from_a_whole_vocabulary_is_that_of_a_full_sort(isa, spread, top_p, min_p, temperature):
    random = np.random.default_rng(0)
    logits = (spread * random.standard_normal(20_012).round(2)).astype(np.float32)  # many are equal
    logits[random.integers(0, len(logits), 99)] = -np.inf
    tokens, shares = by_a_full_sort(logits, top_p, min_p, temperature)
    for uniform in (0, *random.random(20), 1 - 2**-53):
        rank = tokens.index(load_kernels().draw_token(logits, top_p, min_p, temperature, uniform))
        assert np.isfinite(logits[tokens[rank]])
        assert (shares[rank - 1] if rank else 0) - 1e-5 <= uniform <= shares[rank] + 1e-5


@pytest.mark.parametrize("damage", [np.nan, np.inf, -np.inf])
def test_damaged_chunks_are_found_without_a_copy_of_their_streams(damage):
    streams = [np.full((96, width), 3e38, np.float32) for width in (4, 16_384)]
    streams[0][31, 2] = streams[1][64, 9_999] = damage
    tracemalloc.start()
    found = _chunks_not_finite(MicroBatch([Chunk([0] * 32, 0, {})] * 3), streams)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == [0, 2] and peak < streams[1].size / 4
