"""This times one stage beside llama.cpp at its best setting, on an empty context and deep into one."""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench.support import llama_cpp
from bench.support.report import median_and_range, note, print_table
from launch.frontend.startup import run_plan
from pipe.engine.coordinator import Coordinator
from pipe.formats.locate import open_model
from pipe.planning.planner import make_plan
from pipe.protocol.request import Request
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams

PROMPT, STEPS = 512, 32
_WORKS = ("prefill", "decode")


def pipe_speeds(coordinator: Coordinator, context: list[int], seed: int) -> tuple[float, float]:
    """Returns prefill and decode after a context, which the prefix cache holds from the first call on."""
    sampling = SamplingParams(temperature=100, top_p=1, min_p=0, seed=seed)  # greedy text would loop
    generator = random.Random(seed)

    def times(prompt: int, steps: int) -> list[float]:
        tokens = context + generator.choices(range(coordinator.plan.vocab_size), k=prompt)
        request = Request(prompt=tokens, max_tokens=steps + 1, sampling=sampling, speculate=False)
        cached, started = coordinator.stats().cached_tokens, time.perf_counter()
        moments = [token.time - started for token in coordinator.generate(request)]
        if prompt and coordinator.stats().cached_tokens - cached != len(context):
            raise SystemExit("the prefix cache did not hold just the context")
        return moments

    if context:
        times(0, 0)
    first, *_, last = times(1, STEPS)
    return PROMPT / times(PROMPT, 0)[0], STEPS / (last - first)


def compare(model: Path, folder: Path, depths: list[int], threads: int, rounds: int) -> Iterator[list[str]]:
    """Yields a row for each depth and work. pipe's turns lie before, between and after llama-bench's."""
    settings = Settings(devices="cpu", threads=threads, context=max(depths) + 8 * PROMPT, parallel=1)
    with run_plan(make_plan(open_model(model), settings)) as coordinator:
        pipe_speeds(coordinator, [], seed=0)
        for depth in depths:
            context = random.Random(0).choices(range(coordinator.plan.vocab_size), k=depth)
            ours: list[tuple[float, float]] = []
            theirs: dict[str, dict[str, list[float]]] = {work: defaultdict(list) for work in _WORKS}
            # Each call of llama-bench computes the context anew, so at depth one call takes all the rounds.
            calls, repeats = (1, rounds) if depth else (rounds, 1)
            flags = f"-t {threads} -p {PROMPT} -n {STEPS} -d {depth} -r {repeats} --repack 0,1 -lm none"
            for flash in (*("on", "off") * calls, None):
                for _ in range(repeats):
                    ours.append(pipe_speeds(coordinator, context, seed=depth + len(ours) + 1))
                    note(f"{model.stem} at {depth}, pipe: {ours[-1][0]:.1f}, {ours[-1][1]:.1f}")
                for row in llama_cpp.bench_rows(folder, model, f"{flags} -fa {flash}") if flash else ():
                    work, setting = (
                        _WORKS[not row["n_prompt"]],
                        llama_cpp.setting_name(row["repack"], str(flash)),
                    )
                    theirs[work][setting] += row["samples_ts"]
                    note(f"{model.stem} at {depth}, llama.cpp {setting}, {work}: {row['avg_ts']:.1f}")
            for work, speeds in zip(_WORKS, zip(*ours, strict=True), strict=True):
                setting, best = max(theirs[work].items(), key=lambda entry: median(entry[1]))
                cells = [median_and_range(speeds), f"{median_and_range(best)}, {setting}"]
                yield [model.stem, f"{depth:,}", work, *cells, f"{median(speeds) / median(best):.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--llama-cpp", required=True, type=Path, help="the folder that holds llama-bench")
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 16_384], help="multiples of 32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    setup = args.llama_cpp, args.depths, args.threads, args.rounds
    rows = [row for model in args.models for row in compare(model, *setup)]
    print_table(["file", "depth", "work", "pipe", "llama.cpp", "ratio"], rows)


if __name__ == "__main__":
    main()
