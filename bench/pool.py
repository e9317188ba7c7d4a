"""This times a one-core stage with a one-core expert pool, as Ray actors, against that stage alone."""

import argparse
from contextlib import ExitStack
from functools import partial

from bench.support.report import print_table
from bench.support.turns import Speeds
from launch.benchmark.throughput import decode_speed
from launch.frontend.startup import run_plan
from pipe.engine.coordinator import Coordinator
from pipe.formats.locate import open_model
from pipe.planning.planner import make_plan
from pipe.settings import Settings

# The sequences alone and with the pool, the steps, and the turns per round.
WORK = {"one stream": (1, 1, 16, 3), "16 sequences against 8": (8, 16, 24, 1)}


def decode(pipeline: Coordinator, steps: int, sequences: int, seed: int) -> float:
    return decode_speed(pipeline, steps, sequences, seed=seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="take only the kinds of work whose names hold this")
    args = parser.parse_args()
    works = {name: work for name, work in WORK.items() if args.only in name}

    checkpoint, speeds = open_model(args.model), Speeds()
    with ExitStack() as running:

        def start(experts: str, runtime: str) -> Coordinator:
            settings = Settings(devices="cpu", threads=1, context=2048, experts=experts, runtime=runtime)
            pipeline = running.enter_context(run_plan(make_plan(checkpoint, settings)))
            decode_speed(pipeline, 4, 16)
            return pipeline

        alone, pooled = start("stage", "local"), start("pool", "ray")
        for _ in range(args.rounds):
            for work, (few, many, steps, turns) in works.items():
                sides = {
                    "alone": partial(decode, alone, steps, few),
                    "pool": partial(decode, pooled, steps, many),
                }
                speeds.take(work, sides, turns)
    rows = [
        [work, speeds.cell(work, "alone"), speeds.cell(work, "pool"), speeds.ratio(work, "pool", "alone")]
        for work in works
    ]
    print_table(["decode", "the stage alone, tokens/s", "with the pool, tokens/s", "ratio"], rows)


if __name__ == "__main__":
    main()
