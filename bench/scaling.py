"""Two one-core stages as Ray actors against one one-core stage in-process, taking turns."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median

from bench.report import median_and_range, note, print_table
from launch.runtime import run_plan
from launch.throughput import decode_speed, prefill_speed
from pipe.engine.coordinator import Coordinator
from pipe.formats.locate import open_model
from pipe.planning.planner import make_plan
from pipe.planning.settings import Settings

SEQUENCES_PER_STAGE = 8
# Each kind of work, and its turns per round. Short turns keep a machine's drift out of a ratio near 1.
WORK: dict[str, tuple[Callable[[Coordinator], float], int]] = {
    "2,048-token prompt": (lambda pipeline: prefill_speed(pipeline, 2048), 1),
    f"decode, {SEQUENCES_PER_STAGE} sequences per stage": (
        lambda pipeline: decode_speed(pipeline, 32, SEQUENCES_PER_STAGE * len(pipeline.plan.stages)),
        1,
    ),
    "decode, one stream": (lambda pipeline: decode_speed(pipeline, 24), 6),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--chunk", type=int, default=128, help="tokens per micro-batch, on both sides")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    checkpoint = open_model(args.model)
    samples: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    with ExitStack() as running:
        settings = [
            Settings(devices=devices, threads=1, micro_batch=args.chunk) for devices in ("cpu", "cpu,cpu")
        ]
        pipelines = [running.enter_context(run_plan(make_plan(checkpoint, each))) for each in settings]
        for pipeline in pipelines:
            prefill_speed(pipeline, 512)
        for turn in range(args.rounds):
            note(f"round {turn + 1} of {args.rounds}")
            for work, (measure, turns) in WORK.items():
                for pipeline, speeds in list(zip(pipelines, samples[work], strict=True)) * turns:
                    speeds.append(measure(pipeline))
    rows = [
        [work, median_and_range(one), median_and_range(two), f"{median(two) / median(one):.2f}x"]
        for work, (one, two) in samples.items()
    ]
    print_table(["work", "one stage, tokens/s", "two stages, tokens/s", "ratio"], rows)


if __name__ == "__main__":
    main()
