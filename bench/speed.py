"""This times one stage beside its peers at their best settings: same file, same threads, taking turns."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.support import contenders
from bench.support.contenders import (
    BATCH_DECODES,
    DECODE,
    DEEP_DECODE,
    IK,
    LLAMA,
    LONG_PREFILL,
    PIPE,
    PREFILL,
    Contender,
)
from bench.support.report import median_and_range, note, print_table
from bench.support.speed_plot import Ratio, write_plot
from launch.benchmark.throughput import prefill_speed
from launch.frontend.startup import run_plan
from pipe.backends.cpu.rates import memory_bandwidth
from pipe.formats.locate import open_model
from pipe.planning.planner import make_plan
from pipe.settings import Settings

WORKS = (DECODE, DEEP_DECODE, *BATCH_DECODES.values(), PREFILL, LONG_PREFILL)
COLUMNS = ["file", "work", PIPE, LLAMA, "ratio", IK, "ratio"]
SHORT_FORMS = {LONG_PREFILL: PREFILL, DEEP_DECODE: DECODE}
HOPELESS = 0.8  # a setting whose best round is below this share of another's median takes no more turns


class Contest:
    """A contest times contenders in turns, and drops the settings that fall far behind."""

    def __init__(self) -> None:
        self._samples: dict[tuple[str, str], dict[Contender, list[float]]] = defaultdict(dict)

    def hold(self, field: list[Contender], rounds: int) -> None:
        field = sorted(field, key=lambda contender: contender.works[0])  # rivals run one after another
        for _ in range(rounds):
            for contender in field:
                for work, speed in zip(contender.works, contender.measure(), strict=True):
                    self._samples[contender.program, work].setdefault(contender, []).append(speed)
                    note(f"{work}, {contender.program} {contender.setting}: {speed:.1f}")
            field = [contender for contender in field if self._has_a_chance(contender)]

    def best(self, program: str, work: str) -> tuple[Contender, list[float]] | None:
        entries = self._samples[program, work].items()
        return max(entries, key=lambda entry: median(entry[1]), default=None)

    def suits_long_work(self, contender: Contender) -> bool:
        """Returns whether a contender repacks as the best one did on the short form of its work.

        Repacking has nothing to do with attention, so the short form can decide.
        """
        winners = (self.best(contender.program, SHORT_FORMS[work]) for work in contender.works)
        return any(winner and winner[0].repacks == contender.repacks for winner in winners)

    def _has_a_chance(self, contender: Contender) -> bool:
        for work in contender.works:
            entries = self._samples[contender.program, work]
            if max(entries[contender]) >= HOPELESS * max(map(median, entries.values())):
                return True
        return False


@dataclass(frozen=True)
class SpeedSetup:
    """This says which peers to run, on which kinds of work, and for how many rounds."""

    llama_cpp: Path
    ik: Path | None = None
    threads: int = 2
    rounds: int = 5
    long_rounds: int = 5
    works: tuple[str, ...] = WORKS


def compare(model: Path, setup: SpeedSetup) -> Iterator[tuple[list[str], Ratio]]:
    """Yields a row of COLUMNS, and its ratios, for each kind of work."""
    note(model.name)
    context, threads = contenders.LONG_PROMPT + 256, setup.threads
    settings = Settings(devices="cpu", threads=threads, context=context, parallel=contenders.SEQUENCES)
    plan, contest = make_plan(open_model(model), settings), Contest()
    with run_plan(plan) as coordinator:
        prefill_speed(coordinator, contenders.SHORT_PROMPT)
        field = [*contenders.of_pipe(coordinator), *contenders.of_llama_cpp(setup.llama_cpp, model, threads)]
        field += contenders.of_ik(setup.ik, model, threads) if setup.ik else ()
        field = [contender for contender in field if contender.works[0] in setup.works]
        long = [contender for contender in field if contender.works[0] in SHORT_FORMS]
        contest.hold([contender for contender in field if contender not in long], setup.rounds)
        contest.hold(list(filter(contest.suits_long_work, long)), setup.long_rounds)
    for work in WORKS:
        ours, llama, ik = (contest.best(program, work) for program in (PIPE, LLAMA, IK))
        if not (ours and llama):
            continue
        speed = median(ours[1])
        ratio = Ratio(model.stem, work, speed / median(llama[1]), speed / median(ik[1]) if ik else None)
        cells = [model.stem, work, median_and_range(ours[1])]
        cells += [f"{median_and_range(llama[1])}, {llama[0].setting}", f"{ratio.over_llama:.2f}x"]
        cells += [f"{median_and_range(ik[1])}, {ik[0].setting}", f"{ratio.over_ik:.2f}x"] if ik else ["", ""]
        if work == DECODE:
            read = speed * plan.stages[0].cost.bytes_read(1, 1, contenders.STEPS // 2)
            peak = memory_bandwidth(threads)
            note(f"{model.stem}: decode reads {read / 1e9:.1f} GB/s, {read / peak:.0%} of {peak / 1e9:.1f}")
        yield cells, ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--llama-cpp", required=True, type=Path, help="the folder that holds llama-bench")
    parser.add_argument("--ik", type=Path, help="the same for ik_llama.cpp")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-rounds", type=int, default=5, help="for the works of 4,096 tokens")
    parser.add_argument("--plot", type=Path, help="a PNG file for the ratios")
    args = parser.parse_args()
    setup = SpeedSetup(args.llama_cpp, args.ik, args.threads, args.rounds, args.long_rounds)
    results = [result for model in args.models for result in compare(model, setup)]
    print_table(COLUMNS, [cells for cells, _ in results])
    if args.plot:
        write_plot([ratio for _, ratio in results], args.plot)


if __name__ == "__main__":
    main()
