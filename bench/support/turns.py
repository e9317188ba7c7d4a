"""This lets the sides of a comparison take turns, so that a machine's drift falls on all of them alike."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import median

from bench.support.report import median_and_range, note

Sides = Mapping[str, Callable[[int], float]]  # each takes a seed, and gives a speed


class Speeds:
    """This collects the speeds of each side on each kind of work."""

    def __init__(self) -> None:
        self._samples: dict[tuple[str, str], list[float]] = defaultdict(list)

    def take(self, work: str, sides: Sides, turns: int = 1) -> None:
        for _ in range(turns):
            for side, measure in sides.items():
                samples = self._samples[work, side]
                samples.append(measure(len(samples)))
                note(f"{work}, {side}: {samples[-1]:.1f}")

    def cell(self, work: str, side: str) -> str:
        return median_and_range(self._samples[work, side])

    def ratio(self, work: str, side: str, over: str) -> str:
        """Returns the median ratio by turn, if both sides took as many, since neighbouring runs share most
        drift.
        """
        ours, theirs = self._samples[work, side], self._samples[work, over]
        if len(ours) != len(theirs):
            return f"{median(ours) / median(theirs):.2f}x"
        return f"{median(one / other for one, other in zip(ours, theirs, strict=True)):.2f}x"
