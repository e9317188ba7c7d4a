"""This times a GPU's arithmetic to pick its kernel variant.

Mining GPUs throttle dp4a, FMA and tensor cores.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipe.backends.cuda.device.driver import Driver
from pipe.backends.cuda.device.measure import PROBES, Probe, probing
from pipe.backends.cuda.jit.cache import remembered
from pipe.backends.cuda.jit.sources import PLAIN, THROTTLED, Variant, source_files

LEAST_SECONDS = 0.003  # of one timing, which dwarfs a launch
MOST_REPEATS = 1 << 20
ROUNDS = 4
MATMUL_WIDTH = 4096
MATMUL_ROWS = 512  # a chunk of a prompt
# On an ordinary GPU each detour takes about twice as long. A throttle costs several times.
DETOUR_MUST_TAKE = 0.67
# Of the rate of bare int8 dot products. By their data sheets, sound tensor cores reach 0.8 or more.
# By their count of instructions, the decode kernels reach about 0.4 with eight tokens.
MATMUL_MUST_REACH = 0.25
SECOND_TRY_SECONDS = 0.5  # until then, another program's burst of work may be over
_DOT_OPERATIONS, _FMA_OPERATIONS = 8, 2
_MATMULS = 8  # in a timing, so that the wait for the last counts for little

_Rate = Callable[[], float]  # times something once, in operations a second


class Arithmetic(NamedTuple):
    """These are a GPU's operations a second, with the instructions that suit it."""

    matmul_flops: float  # float16, on tensor cores
    dot_ops: float  # int8 dot products
    float_flops: float
    dp4a: bool = True
    fused_multiply_add: bool = True

    @property
    def variant(self) -> Variant:
        tensor_cores = self.matmul_flops >= MATMUL_MUST_REACH * self.dot_ops
        return Variant(self.dp4a, self.fused_multiply_add, tensor_cores)


ASSUMED_ARITHMETIC = Arithmetic(20e12, 25e12, 6e12)  # a modest GPU, for one whose timing fails


def measure_arithmetic(driver: Driver) -> Arithmetic:
    """Returns the GPU's rates of arithmetic.

    They are cached for each GPU and driver, unless they rule out tensor cores: another job may be the cause.
    """

    def is_sound(values: list[float]) -> bool:
        return Arithmetic._make(values).variant.tensor_cores

    key = driver.identity, source_files(PROBES.file)
    return Arithmetic(*remembered("arithmetic", key, lambda: _measure(driver), keep=is_sound))


def _measure(driver: Driver) -> Arithmetic:
    with probing(driver) as probe:
        rates = [
            _matmul(probe),
            *_both_builds(probe, "repeat_dot", _DOT_OPERATIONS),
            *_both_builds(probe, "repeat_multiply_add", _FMA_OPERATIONS),
        ]
        # In turns, so that a change of clocks or another program affects all.
        rounds = [[rate() for rate in rates] for _ in range(ROUNDS)]
        if not _best_of(rounds).variant.tensor_cores:
            time.sleep(SECOND_TRY_SECONDS)
            rounds += [[rate() for rate in rates] for _ in range(ROUNDS)]
    return _best_of(rounds)


def _best_of(rounds: list[list[float]]) -> Arithmetic:
    matmul, dp4a, dp2a, fused, unfused = map(max, zip(*rounds, strict=True))
    keep_dp4a, keep_fused = dp4a >= DETOUR_MUST_TAKE * dp2a, fused >= DETOUR_MUST_TAKE * unfused
    dots, floats = dp4a if keep_dp4a else dp2a, fused if keep_fused else unfused
    return Arithmetic(matmul, dots, floats, keep_dp4a, keep_fused)


def _matmul(probe: Probe) -> _Rate:
    rows, width, driver = MATMUL_ROWS, MATMUL_WIDTH, probe.driver
    # Zeros would draw less power than weights do, and so run faster.
    values = np.tile(np.random.default_rng(0).standard_normal(width).astype(np.float16), width)
    weights, out = probe.allocate(values.nbytes), probe.allocate(4 * rows * width)
    driver.upload(probe.stream, weights, values)

    def enqueue() -> None:
        for _ in range(_MATMULS):
            driver.matmul(probe.stream, out, weights, weights, (rows, width, width))

    return lambda: _MATMULS * 2 * rows * width**2 / probe.seconds(enqueue, 1)


def _both_builds(probe: Probe, kernel: str, operations: int) -> tuple[_Rate, _Rate]:
    """Returns timers for the plain instruction, and for the detour around it."""
    plain, detour = (
        probe.repeater(each.source(PROBES.file, PROBES.kernels), kernel) for each in (PLAIN, THROTTLED)
    )
    repeats = 1
    while repeats < MOST_REPEATS and min(plain(repeats), plain(repeats)) < LEAST_SECONDS:
        repeats *= 4
    work = operations * repeats * probe.steps_per_repeat
    return lambda: work / plain(repeats), lambda: work / detour(repeats)


def describe_variant(variant: Variant) -> str:
    build = f"{'dp4a' if variant.dp4a else 'dp2a'}, {'FMA' if variant.fused_multiply_add else 'no FMA'}"
    return build if variant.tensor_cores else f"{build}, no tensor cores"
