"""These tests check when drafts are sent, on modelled times."""

import random
from statistics import median
from types import SimpleNamespace

import pytest

from pipe.engine.speculation.draft_model import KEPT_TOKENS, TRIAL_TOKENS, DraftModelTrial
from pipe.engine.speculation.mtp import MtpProposer
from pipe.engine.speculation.ngram import NgramMatcher
from pipe.engine.speculation.policy import PLAIN, Room, RowCosts, Stride, best_stride
from pipe.protocol.messages import BatchTiming, DraftChain, StageTimes


def moe_in_memory(shape):
    rows, overlapped = shape
    return (1 + 0.45 * (rows - 1)) * (1.1 if overlapped else 1)


def disk_bound(shape):
    """Two stages share the disk."""
    rows, overlapped = shape
    return rows * (2 if overlapped else 1)


def observe(costs, stride, seconds, stages):
    times = [StageTimes(0, 0, 0, seconds / stages, 0, 0)] * stages
    costs.observe(BatchTiming(0, seconds, 0, stride.rows, times), stride.chunks > 1)


def strides(chance, truth, stages, steps, drift=lambda step: 1):
    """Returns the strides chosen in turn, where the planner expects a MoE model in memory."""
    costs, chosen, noise = RowCosts(moe_in_memory, stages, []), [], random.Random(0)
    for _ in range(8):
        observe(costs, PLAIN, 0.03, stages)
    for step in range(steps):
        chosen.append(stride := best_stride(chance, costs, Room((1, 2, 3), stages)))
        seconds = 0.03 * truth((stride.rows, stride.chunks > 1)) * drift(step) * noise.uniform(0.9, 1.1)
        observe(costs, stride, seconds, stages)
    return chosen


@pytest.mark.parametrize(
    ("chance", "stages", "best"),
    [
        (0.05, 2, PLAIN),
        (0.3, 1, PLAIN),
        (0.4, 2, Stride(1, 2)),
        (0.97, 1, Stride(3, 1)),
        (0.97, 2, Stride(3, 2)),
    ],
)
def test_surer_drafts_go_further(chance, stages, best):
    assert strides(chance, moe_in_memory, stages, 200).count(best) > 180


@pytest.mark.parametrize("stages", [1, 2])
def test_it_stops_where_rows_are_dear_and_tries_again_rarely(stages):
    chosen = strides(0.9, disk_bound, stages, 2000)[100:]
    assert 0.95 < chosen.count(PLAIN) / len(chosen) < 1


def test_a_machine_that_slows_down_is_not_taken_for_dear_rows():
    chosen = strides(0.97, moe_in_memory, 2, 1000, drift=lambda step: 1 + step / 500)
    assert PLAIN not in chosen


@pytest.mark.parametrize("pays", [True, False])
def test_a_draft_model_stays_on_only_if_it_measures_faster(pays):
    trial, states = DraftModelTrial(), []
    for _ in range(sum(TRIAL_TOKENS.values()) + KEPT_TOKENS + 1):
        states.append(trial.on)
        trial.observe(1, 0.02 if trial.on == pays else 0.03)
    assert states == [True] * TRIAL_TOKENS[True] + [False] * TRIAL_TOKENS[False] + [pays] * KEPT_TOKENS + [
        True
    ]


def ngram_drafts(tokens, count=3, start=1):
    ngram = NgramMatcher()
    for length in range(start, len(tokens) + 1):
        ngram.follow(tokens[:length])
    return ngram.drafts(tokens, count)


@pytest.mark.parametrize("start", [1, 9])
def test_ngram_matching_takes_the_latest_of_the_longest_matches(start):
    assert ngram_drafts([1, 2, 3, 4, 9, 2, 5, 8, 1, 2], start=start) == [3, 4, 9]
    assert ngram_drafts([2, 3, 4, 9, 2, 5, 8, 7, 6, 2], start=start) == [5, 8, 7]
    assert ngram_drafts(list(range(10)), start=start) == []


def test_ngram_matching_repeats_a_loop_and_takes_any_id():
    assert ngram_drafts([7, 0xD800, 2_000_000, 0xD800], 5) == [2_000_000, 0xD800] * 2 + [2_000_000]


def test_ngram_matching_goes_on_with_a_copy_after_an_edit():
    original = [*range(100, 110), 1, 5, 6, 7, *range(200, 230), 5, 8, 9]
    assert ngram_drafts([*original, *range(100, 110), 2, 5], 2) == [6, 7]


def test_ngram_matching_learns_how_good_it_is_without_sending_anything():
    noise, copy = random.Random(0).choices(range(50), k=400), list(range(200)) * 2
    chances = []
    for tokens in (noise, copy):
        ngram = NgramMatcher()
        for length in range(1, len(tokens) + 1):
            ngram.follow(tokens[:length])
        chances.append(ngram.chance)
    assert chances[0] < 0.15 < 0.98 < chances[1]


def mtp_orders(acceptance, truth, passes=600, at_first=None):
    """Returns how many drafts the head is asked for in each pass, if it always claims to be sure."""
    costs, proposer, noise = RowCosts(truth, 1, []), MtpProposer(0.002), random.Random(0)
    state, room, orders = SimpleNamespace(tokens=[0], chains=[]), Room((2, 3, 4, 6), 1), []

    def worth_drafting(chance, seconds):
        return best_stride(chance, costs, room._replace(drafting=seconds / 0.03)).drafts

    for step in range(passes):
        chance = at_first if at_first and step < passes // 4 else acceptance
        orders.append(count := proposer.order(0.0, worth_drafting))
        observe(costs, Stride(count + 1, 1), 0.03 * truth((count + 1, False)), 1)
        drafts = [int(noise.random() >= chance) for _ in range(count)]
        if drafts:
            proposer.receive(state, DraftChain(0, len(state.tokens), drafts, [1.0] * count))
        state.tokens += [0] * ([*drafts, 1].index(1) + 1)
    return orders[passes // 2 :]


def dense(shape):
    return 1 + 0.05 * (shape[0] - 1)


@pytest.mark.parametrize(("acceptance", "truth"), [(0.2, moe_in_memory), (0.8, disk_bound)])
def test_a_head_that_does_not_pay_is_only_probed(acceptance, truth):
    orders = mtp_orders(acceptance, truth)
    assert 0 < sum(orders) < len(orders) / 8


def test_a_head_chains_further_where_rows_are_cheap():
    assert 0 < median(mtp_orders(0.85, moe_in_memory)) < median(mtp_orders(0.85, dense))


def test_a_head_comes_back_when_the_text_suits_it_again():
    assert min(mtp_orders(0.9, moe_in_memory, passes=1600, at_first=0.05)) > 0
