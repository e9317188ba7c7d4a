"""The policy says how far to draft ahead of a stream, from what rows cost and how often drafts are right.

The logarithm of a micro-batch's time is taken to be a level, which drifts with machine and context, plus
the prediction and three corrections: for more rows, for running beside others, and for its very shape. Each
error is shared out by how unsure each term is, as in a Kalman filter. Reads no clock.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pipe.planning.plan import Plan
from pipe.protocol.messages import BatchTiming

Shape = tuple[int, bool]  # the rows, and whether other micro-batches are in flight
_PLAIN_SHAPE: Shape = (1, False)

_NOISE = 0.15**2  # the variance of one micro-batch
_LARGEST_ERROR = 1.0  # a hiccup counts for no more
_TELLING_BATCHES = 8  # further ones of the same shape in a row show only how the level drifts
# A shape counts as so many deviations cheaper. As its terms grow unsure, it is thus given another try.
_HOPE = 0.5
_SHARE_GAIN = 0.1
_PLANNED_CONTEXT, _PLANNED_CROWDING = 1024, 0.1


_MARGIN = 1.05  # by which a longer stride must win, as chunks of changing length leave gaps in the pipeline
_LONE_MARGIN = 1.01  # over other drafts, where a stream has one chunk in flight
_LEAST_USE = 0.1  # no micro-batch is sent with less chance than this of being of use
_SUREST = 0.99

# In wrong drafts, since those are what tells a chance of 0.95 from one of 0.99.
_PRIOR_MISSES, _REMEMBERED_MISSES = 2, 12


@dataclass(slots=True)
class _Term:
    most_variance: float
    drift: float  # the variance that each micro-batch adds
    mean: float = 0.0
    _variance: float = math.inf
    _step: int = 0

    def variance(self, step: int) -> float:
        return min(self._variance + self.drift * (step - self._step), self.most_variance)

    def learn(self, error: float, weight: float, spread: float, step: int) -> None:
        variance = self.variance(step)
        gain = variance * weight / spread
        self.mean += gain * error
        self._variance, self._step = variance * (1 - gain * weight), step


_Terms = list[tuple[_Term, float]]  # each with its weight


class RowCosts:
    """This learns what a micro-batch of each shape costs, starting from the planner's prediction."""

    def __init__(
        self, predicted: Callable[[Shape], float], stages: int, pools: Sequence[Sequence[int]]
    ) -> None:
        """Takes each shape's predicted time over a plain one's, and the stages that each pool serves."""
        self._predicted, self._pools = predicted, pools
        self._level, self._rows, self._crowding = _Term(1, 3e-4), _Term(0.6**2, 1e-4), _Term(0.3**2, 1e-4)
        self._shapes: dict[Shape, tuple[float, _Terms]] = {_PLAIN_SHAPE: (0.0, [])}
        self._steps, self._latest, self._repeats = 0, _PLAIN_SHAPE, 0
        # Shares of the workers' time: the busiest's, the same without the last stage, and the links' on top.
        self.busiest = self.busiest_early = 1 / (stages + len(pools))
        self.links = 0.0

    def __call__(self, rows: int, overlapped: bool) -> float:
        """Returns the workers' time together, in units of a plain decode's."""
        logarithm, terms = self._shape((rows, overlapped))
        mean, variance = self._sum(terms)
        return math.exp(logarithm + mean - _HOPE * math.sqrt(variance))

    @property
    def plain_seconds(self) -> float | None:
        """Returns the workers' time for a plain decode, once any has been measured."""
        return math.exp(self._level.mean) if self._steps else None

    def observe(self, timing: BatchTiming, overlapped: bool, draft_seconds: float = 0) -> None:
        """Learns from a micro-batch that held only decodes, after which the last stage drafted so long."""
        *early, last = [stage.busy for stage in timing.stages]
        last -= draft_seconds
        early += [sum(timing.stages[index].pool_busy for index in served) for served in self._pools]
        if (total := sum(early) + last) <= 0:
            return
        self._learn(shape := (timing.decode_tokens, overlapped), math.log(total))
        slowest = max(early, default=0.0)
        self.busiest += _SHARE_GAIN * (max(slowest, last) / total - self.busiest)
        self.busiest_early += _SHARE_GAIN * (slowest / total - self.busiest_early)
        if shape == _PLAIN_SHAPE:
            self.links += _SHARE_GAIN * (
                max((timing.returned - timing.sent - draft_seconds) / total - 1, 0) - self.links
            )

    def _learn(self, shape: Shape, measured: float) -> None:
        predicted, terms = self._shape(shape)
        level = measured - predicted - self._sum(terms)[0]
        if not self._steps:
            self._level.mean = level
        self._steps += 1
        self._latest, self._repeats = shape, self._repeats + 1 if shape == self._latest else 0
        error = min(max(level - self._level.mean, -_LARGEST_ERROR), _LARGEST_ERROR)
        spread = _NOISE + self._level.variance(self._steps) + self._sum(terms)[1]
        self._level.learn(error, 1.0, spread, self._steps)
        for term, weight in terms:
            term.learn(error if self._repeats < _TELLING_BATCHES else 0.0, weight, spread, self._steps)

    def _sum(self, terms: _Terms) -> tuple[float, float]:
        """Returns the mean and the variance of the terms' weighted sum."""
        mean = variance = 0.0
        for term, weight in terms:
            mean += weight * term.mean
            variance += weight * weight * term.variance(self._steps)
        return mean, variance

    def _shape(self, shape: Shape) -> tuple[float, _Terms]:
        if shape not in self._shapes:
            rows, overlapped = shape
            terms = [
                (self._rows, 1 - 1 / rows),
                (self._crowding, float(overlapped)),
                (_Term(0.07**2, 1e-5), 1.0),
            ]
            self._shapes[shape] = math.log(self._predicted(shape)), terms
        return self._shapes[shape]


def planned_seconds(plan: Plan, rows: int, overlapped: bool = False) -> float:
    """Returns the workers' planned time for so many rows. Those that overlap share memory and one disk."""
    own = [stage.cost.times(rows, rows, _PLANNED_CONTEXT) for stage in plan.stages]
    seconds = sum(times.seconds for times in own)
    return seconds + (_PLANNED_CROWDING * seconds + sum(times.disk for times in own) if overlapped else 0)


def planned_factor(plan: Plan, shape: Shape) -> float:
    """Returns a shape's planned time over a plain one's."""
    return planned_seconds(plan, *shape) / planned_seconds(plan, 1)


class Stride(NamedTuple):
    """A stride says how far a stream drafts ahead."""

    rows: int  # in each of a stream's chunks
    chunks: int  # of it in flight

    @property
    def drafts(self) -> int:
        return self.rows * self.chunks - 1


PLAIN = Stride(1, 1)


class Room(NamedTuple):
    """This is what the pipeline has for each of the streams that decode."""

    rows: tuple[int, ...]  # that a chunk with drafts may have, in order
    chunks: int  # in flight
    streams: int = 1  # in each micro-batch
    micro_batches: int = 1  # that the streams are shared out over
    tentative: int = sys.maxsize  # rows in all of its chunks together
    drafting: float = 0  # what the last stage spends on each draft, in units of a plain decode


@cache
def row_counts(least: int, most: int) -> tuple[int, ...]:
    """Returns the row counts worth telling apart: 1, 2, 3, 4, 6, 8, 12 and so on. Each has its own cost."""
    ladder = {1, most, *(base << power for base in (2, 3) for power in range(most.bit_length()))}
    return tuple(sorted(rows for rows in ladder if least <= rows <= most))


def best_stride(chance: float, costs: RowCosts, room: Room) -> Stride:
    """Returns the fastest stride, given the `chance` that a draft is right if those before it are."""
    if chance < _LEAST_USE:
        return PLAIN
    chance = min(chance, _SUREST)
    best, least = PLAIN, _time(PLAIN, chance, costs, room) / _MARGIN
    for rows in room.rows:
        useful = 1 + int(math.log(_LEAST_USE) / (rows * math.log(chance)))
        for chunks in dict.fromkeys((1, max(min(room.chunks, useful, room.tentative // rows), 1))):
            if (own := _time(Stride(rows, chunks), chance, costs, room)) < least:
                best, least = Stride(rows, chunks), own / (_MARGIN if room.chunks > 1 else _LONE_MARGIN)
    return best


def _time(stride: Stride, chance: float, costs: RowCosts, room: Room) -> float:
    """Returns the time from one wrong draft to the next: a round trip, and then chunk after chunk."""
    overlapped = stride.chunks > 1 or room.micro_batches > 1
    work = costs(stride.rows * room.streams, overlapped)
    drafting = room.drafting * stride.drafts
    busiest = (costs.busiest * work + drafting) * room.micro_batches
    round_trip = max(work + drafting + costs.links, busiest)
    chunks = 1 / (1 - chance**stride.rows)
    time = round_trip + (chunks - 1) * max(busiest, round_trip / stride.chunks)
    if stride.chunks > 1:  # the right token queues behind rejected chunks, except in the last stage
        time += max(stride.chunks * room.micro_batches * costs.busiest_early * work - round_trip, 0)
    return time


class Odds:
    """This is a running estimate of the chance that a draft is right."""

    def __init__(self, prior: float, prior_misses: float = _PRIOR_MISSES) -> None:
        self.chance, self._weight = prior, prior_misses / (1 - prior)
        self._most_weight = _REMEMBERED_MISSES / (1 - prior)

    def count(self, right: bool) -> None:
        self._weight = min(self._weight + 1, self._most_weight)
        self.chance += (right - self.chance) / self._weight

    def forget(self, kept: float) -> None:
        """Lets what it has seen so far weigh at most as much as so many drafts."""
        self._weight = min(self._weight, kept)
