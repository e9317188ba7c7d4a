"""This times a GPU's arithmetic to pick its kernel variant.

Mining GPUs throttle dp4a, FMA and tensor cores. The GTX 16 series takes `mma`, but has no tensor cores.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from pipe.backends.cuda.device.driver import Driver, DriverError, Source
from pipe.backends.cuda.device.measure import PROBES, Probe, probing
from pipe.backends.cuda.jit.cache import remembered
from pipe.backends.cuda.jit.sources import source_files
from pipe.backends.cuda.jit.variants import STANDARD, THROTTLED, Variant

MMA_PROBES = Source("probe_mma.cu", ("repeat_float_mma", "repeat_integer_mma"))
LEAST_MMA_CAPABILITY = (7, 5)
LEAST_SECONDS = 0.003  # of one timing, which dwarfs a launch
MOST_REPEATS = 1 << 20
ROUNDS = 4
# On an ordinary GPU each workaround takes about twice as long. A throttle costs several times.
WORKAROUND_MUST_TAKE = 0.67
# These are shares of the rate of int8 dot products. By their data sheets, sound tensor cores reach half of it
# or more in float16, and twice it or more in int8. An `mma` that runs on other units cannot beat it.
FLOAT_MMA_MUST_REACH, INTEGER_MMA_MUST_REACH = 0.25, 1.25
SECOND_TRY_SECONDS = 0.5  # until then, another program's burst of work may be over
_DOT_OPERATIONS, _FMA_OPERATIONS = 8, 2
_MMA_OPERATIONS = 128, 256  # for each lane of m16n8k16, and of m16n8k32

_Rate = Callable[[], float]  # times something once, in operations a second


class Arithmetic(NamedTuple):
    """These are a GPU's operations a second, with the instructions that suit it."""

    matmul_flops: float  # float16 `mma` with float32 sums; 0 without it
    dot_ops: float  # int8 dot products
    float_flops: float
    dp4a: bool = True
    fused_multiply_add: bool = True
    integer_mma: bool = True  # whether it clearly beats dot products

    @property
    def variant(self) -> Variant:
        tensor_cores = self.integer_mma and self.matmul_flops >= FLOAT_MMA_MUST_REACH * self.dot_ops
        return Variant(self.dp4a, self.fused_multiply_add, tensor_cores)


ASSUMED_ARITHMETIC = Arithmetic(20e12, 25e12, 6e12)  # a modest GPU, for one whose timing fails


def measure_arithmetic(driver: Driver) -> Arithmetic:
    """Returns the GPU's rates of arithmetic.

    They are cached for each GPU and driver, unless they rule out tensor cores that it may have:
    another job may be the cause.
    """

    def is_sound(values: list[float]) -> bool:
        return not has_mma(driver) or Arithmetic._make(values).variant.tensor_cores

    key = driver.identity, source_files(PROBES.file), source_files(MMA_PROBES.file)
    return Arithmetic(*remembered("arithmetic", key, lambda: _measure(driver), keep=is_sound))


def has_mma(driver: Driver) -> bool:
    return driver.identity.capability >= LEAST_MMA_CAPABILITY


def _measure(driver: Driver) -> Arithmetic:
    with probing(driver) as probe:
        rates = [
            *_tensor_cores(probe),
            *_both_builds(probe, "repeat_dot", _DOT_OPERATIONS),
            *_both_builds(probe, "repeat_multiply_add", _FMA_OPERATIONS),
        ]
        # In turns, so that a change of clocks or another program affects all.
        rounds = [[rate() for rate in rates] for _ in range(ROUNDS)]
        if has_mma(driver) and not _best_of(rounds).variant.tensor_cores:
            time.sleep(SECOND_TRY_SECONDS)
            rounds += [[rate() for rate in rates] for _ in range(ROUNDS)]
    return _best_of(rounds)


def _best_of(rounds: list[list[float]]) -> Arithmetic:
    float_mma, integer_mma, dp4a, dp2a, fused, unfused = map(max, zip(*rounds, strict=True))
    keep_dp4a, keep_fused = dp4a >= WORKAROUND_MUST_TAKE * dp2a, fused >= WORKAROUND_MUST_TAKE * unfused
    dots, floats = dp4a if keep_dp4a else dp2a, fused if keep_fused else unfused
    return Arithmetic(
        float_mma, dots, floats, keep_dp4a, keep_fused, integer_mma >= INTEGER_MMA_MUST_REACH * dots
    )


def _tensor_cores(probe: Probe) -> list[_Rate]:
    """Returns timers for bare `mma` in float16 and in int8. The self-check times whole kernels."""

    def timer(kernel: str, operations: int) -> _Rate:
        seconds = probe.repeater(MMA_PROBES, kernel)
        repeats = _enough_repeats(seconds)
        return lambda: operations * repeats * probe.steps_per_repeat / seconds(repeats)

    if has_mma(probe.driver):
        with suppress(DriverError):  # the plain kernels may compile even so
            return list(map(timer, MMA_PROBES.kernels, _MMA_OPERATIONS))
    return [lambda: 0.0] * len(MMA_PROBES.kernels)


def _enough_repeats(seconds: Callable[[int], float]) -> int:
    repeats = 1
    while repeats < MOST_REPEATS and min(seconds(repeats), seconds(repeats)) < LEAST_SECONDS:
        repeats *= 4
    return repeats


def _both_builds(probe: Probe, kernel: str, operations: int) -> tuple[_Rate, _Rate]:
    """Returns timers for the usual instruction, and for the workaround for its throttle."""
    usual, workaround = (
        probe.repeater(each.source(PROBES.file, PROBES.kernels), kernel) for each in (STANDARD, THROTTLED)
    )
    repeats = _enough_repeats(usual)
    work = operations * repeats * probe.steps_per_repeat
    return lambda: work / usual(repeats), lambda: work / workaround(repeats)


def describe_variant(variant: Variant) -> str:
    build = f"{'dp4a' if variant.dp4a else 'dp2a'}, {'FMA' if variant.fused_multiply_add else 'no FMA'}"
    return build if variant.tensor_cores else f"{build}, no tensor cores"
