"""This reads what to measure: the lists that the user gave, and the grid that they span."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeVar

from launch.benchmark.throughput import DECODE_PROMPT, context_needed
from pipe.errors import InputError
from pipe.planning.hardware.devices import MAX_STAGES
from pipe.settings import MAX_MICRO_BATCH, MAX_PARALLEL
from pipe.units import parse_size

MAX_TOKENS = 1 << 20
MAX_REPETITIONS = 1000
MAX_LIST_ENTRIES = 64
MAX_ROWS = 1000

Entry = TypeVar("Entry")


class Setup(NamedTuple):
    """A setup is a choice of settings that needs a pipeline of its own. None leaves one to the planner."""

    stages: int
    micro_batch_tokens: int | None
    cache_bytes: int | None


class Case(NamedTuple):
    """A case is one test on a running pipeline."""

    prompt: int
    steps: int = 0
    sequences: int = 1
    micro_batches: int | None = None

    @property
    def test(self) -> str:
        return "decode" if self.steps else "prefill"

    @property
    def depth(self) -> int:
        return self.prompt if self.steps and self.prompt > DECODE_PROMPT else 0

    def __str__(self) -> str:
        if not self.steps:
            return f"prefill {self.prompt}"
        depth = f" at depth {self.depth}" if self.depth else ""
        shared = f" in {self.micro_batches} micro-batch(es)" if self.micro_batches else ""
        return f"decode {self.sequences} x {self.steps}{depth}{shared}"


@dataclass(frozen=True)
class Sweep:
    """A sweep runs every case on every setup."""

    stages: list[int]  # empty if not given
    micro_batch_tokens: list[int]
    caches: list[int]
    cases: list[Case]
    repetitions: int

    @property
    def context(self) -> int:
        return max(context_needed(case.prompt, case.steps, case.sequences) for case in self.cases)

    @property
    def sequences(self) -> int:
        return max(case.sequences for case in self.cases)

    def setups(self, stages: list[int]) -> list[Setup]:
        micro_batch_tokens: list[int | None] = [*self.micro_batch_tokens] or [None]
        caches: list[int | None] = [*self.caches] or [None]
        _check_rows(len(stages) * len(micro_batch_tokens) * len(caches) * len(self.cases))
        return [Setup(*setup) for setup in product(stages, micro_batch_tokens, caches)]


def sweep_from(arguments: Namespace) -> Sweep:
    steps = _count(arguments.n_gen, "-n", 0, MAX_TOKENS)
    cases = [Case(prompt) for prompt in _counts(arguments.n_prompt, "-p", 0, MAX_TOKENS) if prompt]
    depths = _counts(arguments.n_depth, "-d", 0, MAX_TOKENS)
    sequences = _counts(arguments.sequences, "-np", 1, MAX_PARALLEL) or [1]
    shares: list[int | None] = [*_counts(arguments.micro_batches, "--micro-batches", 1, MAX_STAGES)] or [None]
    if steps and max(depths) > DECODE_PROMPT and max(sequences) > 1:
        raise InputError(
            "-d goes only with -np 1: the first sequences would end while others still read their prompts"
        )
    if steps:
        _check_rows(len(depths) * len(sequences) * len(shares))
        cases += [
            Case(max(depth, DECODE_PROMPT), steps, count, share)
            for depth, count, share in product(depths, sequences, shares)
        ]
    if not cases:
        raise InputError("-p 0 and -n 0 leave nothing to measure")
    return Sweep(
        stages=sorted(_counts(arguments.stages, "--stages", 1, MAX_STAGES)),
        micro_batch_tokens=_counts(arguments.micro_batch_tokens, "-ub", 1, MAX_MICRO_BATCH),
        caches=_entries(arguments.caches, "--expert-cache", lambda text: parse_size(text, "--expert-cache")),
        cases=list(dict.fromkeys(cases)),
        repetitions=_count(arguments.repetitions, "-r", 1, MAX_REPETITIONS),
    )


def doubling_to(most: int) -> list[int]:
    return sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})


def check_micro_batches(case: Case, stages: int, slots: int) -> None:
    if (case.micro_batches or 0) > slots:
        raise InputError(
            f"--micro-batches: {stages} stage(s) hold at most {slots}. Name fewer, or raise --stages"
        )


def _check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"these lists make {rows} tests; the limit is {MAX_ROWS}")


def _counts(text: str | None, flag: str, least: int, most: int) -> list[int]:
    return _entries(text, flag, lambda entry: _count(entry, flag, least, most))


def _entries(text: str | None, flag: str, parse: Callable[[str], Entry]) -> list[Entry]:
    entries = [] if text is None else text.strip().removesuffix(",").split(",")
    if len(entries) > MAX_LIST_ENTRIES:
        raise InputError(f"{flag} has {len(entries)} entries; the limit is {MAX_LIST_ENTRIES}")
    return list(dict.fromkeys(map(parse, entries)))


def _count(typed: str | int, flag: str, least: int, most: int) -> int:
    text = str(typed).strip()
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise InputError(
            f"{flag} must be a whole number from {least} to {most}, not {text[:40] or 'nothing'}"
        )
    return int(text)
