"""One stage beside llama.cpp at its best setting: same file, same threads, taking turns."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import median

from bench import llama_cpp
from bench.report import median_and_range, note, print_table
from launch.runtime import run_plan
from launch.throughput import decode_speed, prefill_speed
from pipe.formats.locate import open_model
from pipe.planning.planner import make_plan
from pipe.planning.settings import Settings

PROMPT_TOKENS, NEW_TOKENS = 512, 128


def compare(model: Path, binaries: Path, threads: int, rounds: int) -> list[list[str]]:
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with run_plan(make_plan(open_model(model), Settings(devices="cpu", threads=threads))) as coordinator:
        prefill_speed(coordinator, PROMPT_TOKENS)
        for turn in range(rounds):
            note(f"{model.name}: round {turn + 1} of {rounds}")
            ours["prefill"].append(prefill_speed(coordinator, PROMPT_TOKENS, seed=turn))
            ours["decode"].append(decode_speed(coordinator, NEW_TOKENS, seed=turn))
            for work, setting, speed in llama_cpp.speeds(binaries, model, threads, PROMPT_TOKENS, NEW_TOKENS):
                theirs[work][setting].append(speed)
    rows = []
    for work, samples in ours.items():
        setting, best = max(theirs[work].items(), key=lambda entry: median(entry[1]))
        ratio = f"{median(samples) / median(best):.2f}x"
        rows.append([model.stem, work, median_and_range(samples), median_and_range(best), setting, ratio])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--llama-cpp", required=True, type=Path, help="the folder that holds llama-bench")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rows = [row for model in args.models for row in compare(model, args.llama_cpp, args.threads, args.rounds)]
    print_table(["file", "work", "pipe, tokens/s", "llama.cpp, tokens/s", "its best setting", "ratio"], rows)


if __name__ == "__main__":
    main()
