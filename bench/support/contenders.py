"""This lists the ways in which pipe and its peers can do each kind of work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from bench.support import llama_cpp
from launch.benchmark.throughput import DECODE_PROMPT, decode_speed, prefill_speed, timed_run
from pipe.engine.coordinator import Coordinator

SHORT_PROMPT, LONG_PROMPT, SEQUENCES = 512, 4096, 16
STEPS, FEW_STEPS = 64, 16

DECODE, DEEP_DECODE = "decode", f"decode at depth {LONG_PROMPT:,}"
BATCH_DECODES = {count: f"decode, {count} sequences" for count in (4, SEQUENCES)}
PREFILL, LONG_PREFILL = f"prefill {SHORT_PROMPT}", f"prefill {LONG_PROMPT:,}"
PIPE, LLAMA, IK = "pipe", "llama.cpp", "ik_llama.cpp"


@dataclass(frozen=True)
class Contender:
    """A contender is one program at one setting, with a function that times it."""

    program: str
    works: tuple[str, ...]
    measure: Callable[[], tuple[float, ...]]  # tokens/s, for each of the works
    setting: str = ""
    repacks: bool = False


def of_pipe(coordinator: Coordinator) -> Iterator[Contender]:
    seeds = count()

    def short() -> tuple[float, ...]:
        seed = next(seeds)
        prefill = prefill_speed(coordinator, SHORT_PROMPT, seed=seed)
        return prefill, decode_speed(coordinator, STEPS, seed=seed)

    def batch(sequences: int) -> tuple[float, ...]:
        return (decode_speed(coordinator, FEW_STEPS, sequences, seed=next(seeds)),)

    def long() -> tuple[float, ...]:
        run = timed_run(coordinator, LONG_PROMPT, FEW_STEPS, seed=next(seeds))
        return run.prefill_speed, run.decode_speed

    yield Contender(PIPE, (PREFILL, DECODE), short)
    for sequences, work in BATCH_DECODES.items():
        yield Contender(PIPE, (work,), partial(batch, sequences))
    yield Contender(PIPE, (LONG_PREFILL, DEEP_DECODE), long)


def of_llama_cpp(folder: Path, model: Path, threads: int) -> Iterator[Contender]:
    def short(repack: bool, flash: str) -> tuple[float, ...]:
        return llama_cpp.bench(
            folder,
            model,
            f"-t {threads} -p {SHORT_PROMPT} -n {STEPS} --repack {repack:d} -fa {flash} -lm none",
        )

    def batched(repack: bool, flash: str, prompt: int, sequences: int, wanted: slice) -> tuple[float, ...]:
        setting = f"-t {threads} -fa {flash} -lm none {'' if repack else '--no-repack'}"
        shape = f"-c {LONG_PROMPT + 256} -npp {prompt} -ntg {FEW_STEPS} -npl {sequences}"
        return tuple(llama_cpp.batched_bench(folder, model, f"{setting} {shape}"))[wanted]

    for repack, flash in llama_cpp.SETTINGS:
        measures: dict[tuple[str, ...], Callable[[], tuple[float, ...]]] = {
            (PREFILL, DECODE): partial(short, repack, flash),
            (LONG_PREFILL, DEEP_DECODE): partial(batched, repack, flash, LONG_PROMPT, 1, slice(2)),
        }
        for sequences, work in BATCH_DECODES.items():
            measures[work,] = partial(batched, repack, flash, DECODE_PROMPT, sequences, slice(1, 2))
        for works, measure in measures.items():
            yield Contender(LLAMA, works, measure, llama_cpp.setting_name(repack, flash), repack)


def of_ik(folder: Path, model: Path, threads: int) -> Iterator[Contender]:
    """Yields ik_llama.cpp's contenders. Its llama-bench has no test of several sequences."""
    tests = {
        (PREFILL, DECODE): f"-p {SHORT_PROMPT} -n {STEPS}",
        (LONG_PREFILL,): f"-p {LONG_PROMPT} -n 0",
        (DEEP_DECODE,): f"-p 0 -n 0 -gp {LONG_PROMPT},{FEW_STEPS}",
    }
    for repack in (False, True):
        for works, test in tests.items():
            measure = partial(llama_cpp.bench, folder, model, f"-t {threads} {test} -rtr {repack:d} -mmp 0")
            yield Contender(IK, works, measure, f"repack {'on' if repack else 'off'}", repack)
