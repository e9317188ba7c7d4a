"""The tuner sets the scheduler's pace from measured times. It reads no clock, so simulations use it too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipe.errors import InputError
from pipe.protocol.messages import BatchTiming
from pipe.scheduler.scheduler import Limits, Pace

Seconds = NDArray[np.float64]  # one for each stage, then for each pool

LEAST_PROMPT_TOKENS = 32
_UNMEASURED_PROMPT_TOKENS = 128
# Prefill may lengthen the time between a stream's tokens to the longest of these:
_DECODE_SLOWDOWN = 4  # times its usual length
_LEAST_PROMPT_SLOWDOWN = 2  # times what even the least share makes it
_UNNOTICED_SECONDS = 0.2

_SMOOTHING = 0.2
_LONE_SAMPLING = 8  # a lone stream has no pace to set, and would wait for this work at every token
_MARGIN = 1.05  # by which another number of micro-batches must win
# Workers may share a memory bus or a disk, so half as many at once might each be this much faster.
_HOPED_FOR_HALVING = 1.2
_SETTLING_ROUNDS, _MEASURED_ROUNDS, _KEPT_ROUNDS = 2, 6, 500


class TimeCurve:
    """This gives each worker's time for so many tokens. It is piecewise linear, through octave means."""

    def __init__(self) -> None:
        self._points: dict[int, tuple[float, Seconds]] = {}

    def add(self, tokens: int, seconds: Seconds) -> None:
        size, mean = self._points.get(tokens.bit_length(), (tokens, seconds))
        self._points[tokens.bit_length()] = (
            size + _SMOOTHING * (tokens - size),
            mean + _SMOOTHING * (seconds - mean),
        )

    def __call__(self, tokens: float) -> Seconds:
        nearest = sorted(self._points.values(), key=lambda point: abs(math.log(point[0] / tokens)))
        size, mean = nearest[0]
        proportional = mean * (tokens / size)
        if len(nearest) == 1:
            return proportional
        across = [point for point in nearest[1:] if (point[0] > tokens) != (size > tokens)]
        other_size, other_mean = (across or nearest[1:])[0]
        line = mean + (other_mean - mean) * ((tokens - size) / (other_size - size))
        # Whatever the noise, more tokens take no less time, and no more time each.
        return np.clip(line, np.minimum(mean, proportional), np.maximum(mean, proportional))


@dataclass
class _Trial:
    """A trial measures the time per token with each of one or two numbers of micro-batches, in turn."""

    counts: list[int]
    seconds_per_token: list[float]
    batches: int = 0
    began: float = 0.0
    tokens: int = 0

    @property
    def count(self) -> int:
        if len(self.seconds_per_token) < len(self.counts):
            return self.counts[len(self.seconds_per_token)]
        first, last = self.seconds_per_token[0], self.seconds_per_token[-1]
        return self.counts[-1] if last * _MARGIN < first else self.counts[0]

    @property
    def decided(self) -> bool:
        return len(self.seconds_per_token) == len(self.counts)

    def observe(self, timing: BatchTiming) -> None:
        self.batches += 1
        if self.decided:
            return
        if self.batches <= _SETTLING_ROUNDS * self.count:
            self.began, self.tokens = timing.returned, 0
            return
        self.tokens += timing.decode_tokens
        if self.batches == (_SETTLING_ROUNDS + _MEASURED_ROUNDS) * self.count:
            self.seconds_per_token.append((timing.returned - self.began) / self.tokens)
            self.batches = 0


class Tuner:
    """This chooses the number of micro-batches, and prefill's share. `pools` lists each pool's stages."""

    def __init__(self, limits: Limits, pools: Sequence[Sequence[int]] = ()) -> None:
        self._fixed_micro_batches: int | None = None
        self._limits, self._pools = limits, pools
        self._curve = TimeCurve()
        self._link_seconds = math.inf  # the least that a micro-batch has lately spent outside the workers
        self._micro_batches, self._prompt_tokens = limits.workers, _UNMEASURED_PROMPT_TOKENS
        self._level: int | None = None  # the number of decoding sequences, in half octaves
        self._lone_batches = 0
        self._trials: dict[int, _Trial] = {}  # by level

    @property
    def pace(self) -> Pace:
        return Pace(self._fixed_micro_batches or self._micro_batches, self._prompt_tokens)

    def fix_micro_batches(self, count: int | None) -> None:
        """Shares decodes out over so many, or as many as the links hold. None follows the measured times."""
        if count is not None and count < 1:
            raise InputError(f"the number of micro-batches must be at least 1, not {count}")
        self._fixed_micro_batches = count and min(count, self._limits.slots)

    def observe(self, timing: BatchTiming, decoding: int) -> None:
        if decoding == 1 and self._level == 0 and not timing.prompt_tokens:
            self._lone_batches += 1
            if self._lone_batches % _LONE_SAMPLING:
                return
        pools = [sum(timing.stages[index].pool_busy for index in served) for served in self._pools]
        seconds = np.array([stage.busy for stage in timing.stages] + pools)
        self._curve.add(timing.prompt_tokens + timing.decode_tokens, seconds)
        outside = max(timing.returned - timing.sent - float(seconds.sum()), 1e-6)
        self._link_seconds = min(self._link_seconds * 1.001, outside)
        if not decoding:
            self._level = None
            return
        level = round(2 * math.log2(decoding))
        trial = self._trials.get(level)
        disturbed = level != self._level or timing.prompt_tokens > 0
        if trial and trial.decided:
            stale = trial.batches > _KEPT_ROUNDS * trial.count
        else:
            stale = disturbed or self._fixed_micro_batches is not None
        if not trial or stale:
            trial = self._trials[level] = _Trial(self._candidates(decoding), [])
        else:
            trial.observe(timing)
        self._level, self._micro_batches = level, trial.count
        if disturbed:
            self._prompt_tokens = self._prefill_share(math.ceil(decoding / self.pace.micro_batches))

    def _candidates(self, decoding: int) -> list[int]:
        """Returns the number of micro-batches that the curve favours, and perhaps one that is worth a try."""
        workers = self._limits.workers
        if decoding == 1:
            return [workers]
        usual = min(workers, decoding)
        counts = range(1, min(self._limits.slots, decoding) + 1)
        rounds = {count: self._round_seconds(decoding, count) for count in counts}
        best = min(counts, key=rounds.__getitem__)
        if rounds[best] * _MARGIN < rounds[usual]:
            return [best, workers]
        hoped = {count: rounds[count] * _HOPED_FOR_HALVING ** math.log2(count / usual) for count in counts}
        rival = min(counts, key=hoped.__getitem__)
        return [workers, rival] if hoped[rival] * _MARGIN < rounds[usual] else [workers]

    def _round_seconds(self, decoding: int, count: int) -> float:
        """Returns the time for one token of every sequence: the busiest worker's, or else a round trip's."""
        seconds = self._curve(decoding / count)
        return max(count * float(seconds.max()), float(seconds.sum()) + self._link_seconds)

    def _prefill_share(self, decodes: int) -> int:
        def batch_seconds(prompt_tokens: int) -> float:
            return float(self._curve(decodes + prompt_tokens).sum())

        share = LEAST_PROMPT_TOKENS
        allowed = max(
            _DECODE_SLOWDOWN * batch_seconds(0),
            _LEAST_PROMPT_SLOWDOWN * batch_seconds(share),
            _UNNOTICED_SECONDS,
        )
        while share < self._limits.micro_batch_tokens and batch_seconds(2 * share) <= allowed:
            share *= 2
        return share
