"""Prefetching reads the next layer's predicted experts. Errors cost disk time, so `auto` times both ways."""

from statistics import median

TRIAL_PAIRS = 8
STEPS_BETWEEN_TRIALS = 512
LEAST_GAIN = 0.02


class PrefetchChoice:
    """This decides whether a decode step prefetches, and is told its time. In a trial, steps take turns."""

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._verdict = mode == "on"
        self._trial: list[float] = []  # seconds per row: without, with, without, ...
        self._steps_to_trial = 0

    @property
    def predicts(self) -> bool:
        return len(self._trial) % 2 == 1 if self._in_trial else self._verdict

    def record(self, seconds_per_row: float) -> None:
        if not self._in_trial:
            self._steps_to_trial -= 1
            return
        self._trial.append(seconds_per_row)
        if len(self._trial) > 2 * TRIAL_PAIRS:
            # Against the mean of both neighbours, so that a cache that is warming up favours neither way.
            ratios = [
                2 * self._trial[i] / (self._trial[i - 1] + self._trial[i + 1])
                for i in range(1, 2 * TRIAL_PAIRS, 2)
            ]
            self._verdict = median(ratios) < 1 - LEAST_GAIN
            self._trial, self._steps_to_trial = [], STEPS_BETWEEN_TRIALS

    @property
    def _in_trial(self) -> bool:
        return self._mode == "auto" and self._steps_to_trial == 0
