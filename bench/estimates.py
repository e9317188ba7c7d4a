"""This compares the estimates of `pipe plan` with measured speeds on CPUs: resident, pooled and paged."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from bench.support.report import note, print_table
from launch.benchmark.throughput import timed_run
from launch.frontend.startup import run_plan
from pipe.formats.locate import open_model
from pipe.planning.cost.estimate import TYPICAL_CONTEXT, estimate
from pipe.planning.hardware.measured import forget_speeds
from pipe.planning.planner import make_plan
from pipe.settings import Settings

STEPS = 48
COLUMNS = ("model", "experts", "work", "estimated tokens/s", "measured", "error")


def placements(model: Path, cached_shares: list[float]) -> dict[str, Settings]:
    usual = Settings(devices="cpu", context=2 * TYPICAL_CONTEXT, parallel=1, speculation="off")
    size = sum(each.nbytes for name, each in open_model(model).tensors.items() if "_exps" in name)
    found = {"resident": usual}
    if size:
        found["pooled"] = replace(usual, experts="pool")
        for share in cached_shares:
            paged = replace(usual, experts="ssd", expert_cache=int(share * size), micro_batch=TYPICAL_CONTEXT)
            found[f"paged, {share:.0%} cached"] = paged
    return found


def compare(model: Path, settings: Settings, rounds: int) -> Iterator[tuple[str, float, float]]:
    """Yields each kind of work with its estimated speed, and the median of the measured ones."""
    checkpoint = open_model(model)
    estimated = make_plan(checkpoint, replace(settings, imagine=True))  # as `pipe plan` does
    with run_plan(make_plan(checkpoint, settings)) as pipeline:
        timed_run(pipeline, 64, STEPS)  # fills the caches
        runs = [timed_run(pipeline, TYPICAL_CONTEXT, STEPS, seed=turn) for turn in range(rounds)]
    # On average, a prompt's tokens lie at half its depth.
    prefill = estimate(estimated, TYPICAL_CONTEXT // 2).prefill_tokens_per_second
    yield "prefill", prefill, median(run.prefill_speed for run in runs)
    yield "decode", estimate(estimated).decode_tokens_per_second, median(run.decode_speed for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--cached", type=float, nargs="+", default=[0.2, 0.5], help="shares of the experts")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    forget_speeds()
    rows = []
    for model in args.models:
        for name, settings in placements(model, args.cached).items():
            for work, estimated, measured in compare(model, settings, args.rounds):
                figures = f"{estimated:.1f}", f"{measured:.1f}", f"{estimated / measured - 1:+.0%}"
                rows.append([model.stem, name, work, *figures])
                note(", ".join(rows[-1]))
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
