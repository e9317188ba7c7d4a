"""This simulation runs the real scheduler and tuner, with modelled times in place of stages and links."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pipe.errors import InputError
from pipe.program.batch import FULL, blocks_for
from pipe.protocol.messages import BatchTiming, StageTimes
from pipe.protocol.sizes import micro_batches_in_flight
from pipe.scheduler.scheduler import Limits, Scheduler
from pipe.scheduler.sequence import Batch, Sequence
from pipe.scheduler.tuner import Tuner

MOST_STAGES = 64


class BatchLoad(NamedTuple):
    """This is what a micro-batch asks of a stage."""

    prompt_tokens: int
    decode_tokens: int
    sampled_rows: int  # that the head runs on
    context_tokens: int  # that its sequences have so far, together

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.decode_tokens


class Arrival(NamedTuple):
    """An arrival is one simulated request."""

    prompt_tokens: int
    new_tokens: int
    at: float = 0.0


class SimulationResult(NamedTuple):
    """This holds the simulated times of every micro-batch and token."""

    timings: list[BatchTiming]
    token_times: list[list[float]]  # for each arrival
    seconds: float

    @property
    def busy(self) -> list[float]:
        """Returns each stage's share of the whole time."""
        by_stage = zip(*(timing.stages for timing in self.timings), strict=True)
        return [sum(times.busy for times in own) / self.seconds for own in by_stage]


Seconds = Callable[[int, BatchLoad], float]  # takes the number of a stage or link


class _Pipeline:
    """Each stage and each link takes one micro-batch at a time, in order."""

    def __init__(self, stages: int, stage_seconds: Seconds, link_seconds: Seconds) -> None:
        self._stage_seconds, self._link_seconds = stage_seconds, link_seconds
        self._stages_free, self._links_free = [0.0] * stages, [0.0] * (stages + 1)

    def carry(self, load: BatchLoad, sent: float) -> BatchTiming:
        times: list[StageTimes] = []
        arrived = self._cross(0, load, sent)
        for stage, free in enumerate(self._stages_free):
            started, busy = max(arrived, free), self._stage_seconds(stage, load)
            self._stages_free[stage] = started + busy
            times.append(StageTimes(arrived, started, started + busy, busy, 0.0, 0.0))
            arrived = self._cross(stage + 1, load, started + busy)
        return BatchTiming(sent, arrived, load.prompt_tokens, load.decode_tokens, times)

    def _cross(self, link: int, load: BatchLoad, ready: float) -> float:
        self._links_free[link] = max(ready, self._links_free[link]) + self._link_seconds(link, load)
        return self._links_free[link]


def simulate(
    stages: int,
    stage_seconds: Seconds,
    workload: Iterable[Arrival],
    link_seconds: Seconds = lambda link, load: 0.0,
    micro_batch_tokens: int = 512,
    micro_batches: int | None = None,
) -> SimulationResult:
    """Runs a workload to its end, with a KV cache that never runs out.

    Link 0 leads into the first stage, and the last one back to the coordinator.
    """
    arrivals = list(workload)
    _check(stages, arrivals, micro_batch_tokens)
    blocks = sum(blocks_for(each.prompt_tokens + each.new_tokens) for each in arrivals)
    limits = Limits(
        stages, micro_batches_in_flight(stages), len(arrivals), micro_batch_tokens, {FULL: blocks}
    )
    scheduler, tuner = Scheduler(limits), Tuner(limits)
    tuner.fix_micro_batches(micro_batches)
    pipeline = _Pipeline(stages, stage_seconds, link_seconds)

    requests = {Sequence([0] * each.prompt_tokens, caches=False): each for each in arrivals}
    token_times: dict[Sequence, list[float]] = {sequence: [] for sequence in requests}
    expected = deque(sorted(requests, key=lambda sequence: requests[sequence].at))
    in_flight: deque[tuple[Batch, list[Sequence], BatchTiming]] = deque()
    timings: list[BatchTiming] = []
    while expected or in_flight:
        now = min(
            requests[expected[0]].at if expected else math.inf,
            in_flight[0][2].returned if in_flight else math.inf,
        )
        while expected and requests[expected[0]].at <= now:
            scheduler.add(expected.popleft())
        if in_flight and in_flight[0][2].returned <= now:
            returned, sampled, timing = in_flight.popleft()
            scheduler.retire(returned)
            for sequence in sampled:
                token_times[sequence].append(now)
                if len(token_times[sequence]) < requests[sequence].new_tokens:
                    scheduler.extend(sequence, 0)
                else:
                    scheduler.remove(sequence)
            timings.append(timing)
            tuner.observe(timing, scheduler.decoding)
        scheduler.pace = tuner.pace
        while batch := scheduler.next_batch():
            sampled = [sequence for sequence in batch.sequences if sequence.fed == len(sequence.tokens)]
            context = sum(sequence.fed for sequence in batch.sequences)
            load = BatchLoad(batch.prompt_tokens, batch.decodes, len(sampled), context)
            in_flight.append((batch, sampled, pipeline.carry(load, now)))
    return SimulationResult(timings, list(token_times.values()), timings[-1].returned)


def _check(stages: int, arrivals: list[Arrival], micro_batch_tokens: int) -> None:
    if not 1 <= stages <= MOST_STAGES:
        raise InputError(f"a simulation has 1 to {MOST_STAGES} stages, not {stages}")
    if not arrivals or any(min(each.prompt_tokens, each.new_tokens) < 1 for each in arrivals):
        raise InputError("a simulation needs requests, each with at least one prompt token and one new token")
    if micro_batch_tokens < 1:
        raise InputError(f"a micro-batch holds at least one token, not {micro_batch_tokens}")
