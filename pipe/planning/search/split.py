"""Which stage gets which layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# [start, stop] is the cost of that range of layers to one stage, and infinite if it is ruled out.
Costs = NDArray[np.float64]

_MIB = 1 << 20


@dataclass(frozen=True)
class Taker:
    """What each layer of the model would cost one stage."""

    seconds: Sequence[float]
    needed: Sequence[float] = ()  # bytes that must lie in its room
    wanted: Sequence[float] = ()  # bytes that may lie elsewhere
    room: float = np.inf
    seconds_per_byte_elsewhere: float = 0
    room_is_ram: bool = False

    def range_seconds(self) -> Costs:
        seconds = _range_sums(self.seconds)
        if self.wanted:
            spare = np.maximum(self.room - _range_sums(self.needed), 0)
            seconds += self.seconds_per_byte_elsewhere * np.maximum(_range_sums(self.wanted) - spare, 0)
        return seconds

    def overfill(self, of_ram: bool) -> Costs | float:
        """Squared, so that it is spread evenly, and in whole MiB, so that sums are exact."""
        if not self.needed or of_ram != self.room_is_ram:
            return 0
        return np.ceil(np.maximum(_range_sums(self.needed) - self.room, 0) / _MIB) ** 2


def split_layers(takers: Sequence[Taker]) -> list[range]:
    """Contiguous ranges of at least one layer.

    Each aim only chooses among the splits that are best by those before it: cards are overfilled least,
    then RAM, the slowest stage is as quick as can be, and the others are even.
    """
    layers = len(takers[0].seconds)
    barred = [np.where(np.tri(layers + 1, dtype=bool), np.inf, 0)] * len(takers)
    for of_ram in (False, True):
        overfills = [bars + taker.overfill(of_ram) for bars, taker in zip(barred, takers, strict=True)]
        barred = _bar_all_but_the_cheapest(overfills)
    times = [bars + taker.range_seconds() for bars, taker in zip(barred, takers, strict=True)]
    slowest = _least_totals(times, np.maximum)[-1][layers]
    # Squares over each stage's time for the whole model are least where the times are equal.
    unevenness = [
        np.where(seconds <= slowest, seconds**2 / sum(taker.seconds), np.inf)
        for seconds, taker in zip(times, takers, strict=True)
    ]
    ranges, stop = list[range](), layers
    for before, costs in zip(_least_totals(unevenness)[-2::-1], unevenness[::-1], strict=True):
        start = int(np.argmin(before + costs[:, stop]))
        ranges.insert(0, range(start, stop))
        stop = start
    return ranges


def _least_totals(stages: Sequence[Costs], combine: Callable[[Costs, Costs], Costs] = np.add) -> list[Costs]:
    """[count][stop] is the least cost at which the first `count` stages hold the layers before `stop`."""
    totals = [np.array([0, *[np.inf] * (len(stages[0]) - 1)])]
    for costs in stages:
        totals.append(combine(totals[-1][:, None], costs).min(axis=0))
    return totals


def _bar_all_but_the_cheapest(stages: Sequence[Costs]) -> list[Costs]:
    """Zero for each range that is part of a split with the least sum."""
    before = _least_totals(stages)
    mirrored = _least_totals([costs[::-1, ::-1].T for costs in reversed(stages)])
    after = [totals[::-1] for totals in reversed(mirrored)]
    return [
        np.where(before[index][:, None] + costs + after[index + 1] == before[-1][-1], 0, np.inf)
        for index, costs in enumerate(stages)
    ]


def _range_sums(values: Sequence[float]) -> Costs:
    before = np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])
    return before[None, :] - before[:, None]
