"""The tuner and the scheduler, with modelled times."""

from itertools import pairwise
from statistics import median

import pytest

from pipe.errors import InputError
from pipe.protocol.messages import BatchTiming, StageTimes
from pipe.scheduler.scheduler import Limits
from pipe.scheduler.simulation import Arrival, simulate
from pipe.scheduler.tuner import Tuner


def linear(stage, load):
    return 0.002 + 0.0005 * load.tokens


def link(number, load):
    return 0.0001


def test_one_stream_takes_the_sum_of_its_stages_and_links():
    outcome = simulate(3, linear, [Arrival(10, 3, at=1.0)], link)
    prompt, decode = 3 * 0.007 + 0.0004, 3 * 0.0025 + 0.0004
    assert outcome.token_times == [pytest.approx([1 + prompt + n * decode for n in range(3)])]


@pytest.mark.parametrize("stages", [2, 8, 64])
def test_equal_stages_stay_busy_with_eight_sequences_each(stages):
    outcome = simulate(stages, linear, [Arrival(8, 128 if stages < 64 else 60)] * 8 * stages, link, 64)
    assert min(outcome.busy) > 0.9


def test_unequal_stages_get_fewer_micro_batches_when_weights_set_the_pace():
    def seconds(stage, load):
        return (0.02 if stage else 0.002) + 0.00001 * load.tokens

    workload = [Arrival(4, 300)] * 16
    tuned, one, two = (simulate(2, seconds, workload, micro_batches=count).seconds for count in (None, 1, 2))
    assert tuned < 1.05 * one < 0.7 * two


def test_slow_links_get_a_micro_batch_more():
    outcome = simulate(2, lambda stage, load: 0.001 * load.tokens, [Arrival(1, 100)] * 12, lambda *_: 0.002)
    assert median(timing.decode_tokens for timing in outcome.timings) == 4


@pytest.mark.parametrize(("slowdown", "chosen"), [(1.0, 2), (1.9, 1)])
def test_stages_that_slow_each_other_down_are_found_out_by_trying(slowdown, chosen):
    """As when both read their weights over one bus. No curve of one stage's times can show that."""
    tuner, now, counts = Tuner(Limits(2, 3, 16, 512, {})), 0.0, []
    tuner.observe(BatchTiming(0, 0.1, 256, 0, [StageTimes(0, 0, 0, 0.05, 0, 0)] * 2), 0)
    for _ in range(300):
        counts.append(count := tuner.pace.micro_batches)
        tokens = 16 // count
        seconds = (0.01 + 0.0002 * tokens) * (slowdown if count > 1 else 1)
        now += 2 * seconds / count
        tuner.observe(
            BatchTiming(now - 2 * seconds, now, 0, tokens, [StageTimes(0, 0, 0, seconds, 0, 0)] * 2), 16
        )
    assert 1 in counts
    assert set(counts[50:]) == {chosen}


def test_a_pool_is_a_worker_that_all_its_stages_wait_for():
    def chosen(pool_seconds):
        tuner = Tuner(Limits(3, 4, 16, 512, {}), pools=[[0, 1]])
        for prompt, decodes in ((16, 0), (0, 4)):
            stages = [StageTimes(0, 0, 0, 0.01, pool_seconds, 0)] * 2
            tuner.observe(BatchTiming(0, 0.02 + 2 * pool_seconds, prompt, decodes, stages), 3 * decodes)
        return tuner.pace.micro_batches

    assert chosen(pool_seconds=0.1) == 1
    assert chosen(pool_seconds=0.005) > 1


@pytest.mark.parametrize(("seconds_per_token", "share"), [(0.002, 64), (0.00002, 512)])
def test_a_long_prompt_stalls_a_stream_only_briefly(seconds_per_token, share):
    def seconds(stage, load):
        return 0.01 + seconds_per_token * load.tokens

    outcome = simulate(1, seconds, [Arrival(100, 200), Arrival(4000, 1, at=0.5)])
    assert max(later - earlier for earlier, later in pairwise(outcome.token_times[0])) < 0.2
    assert max(timing.prompt_tokens for timing in outcome.timings if timing.decode_tokens) in (
        share,
        share - 1,
    )


@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("at", [0.01, 0.3, 1.0])
def test_a_short_request_behind_a_long_prompt_waits_for_at_most_two_chunks(stages, at):
    def seconds(stage, load):
        return 0.0005 * load.tokens

    outcome = simulate(stages, seconds, [Arrival(4000, 1), Arrival(11, 1, at)])
    assert outcome.token_times[1][0] - at <= stages * 0.0005 * (2 * 512 + 11)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"stages": 65}, "1 to 64 stages"),
        ({"workload": [Arrival(0, 1)]}, "at least one prompt token"),
        ({"micro_batch_tokens": 0}, "at least one token"),
        ({"micro_batches": 0}, "at least 1"),
    ],
)
def test_bad_simulations(arguments, cause):
    with pytest.raises(InputError, match=cause):
        simulate(**{"stages": 2, "stage_seconds": linear, "workload": [Arrival(1, 1)]} | arguments)
