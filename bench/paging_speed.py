"""This times a model paged inside a budget, the same model resident, and the disk, taking turns."""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from bench.support.report import median_and_range, note, print_table
from launch.benchmark.throughput import prefill_speed
from launch.frontend.startup import run_plan
from pipe.backends.cpu.arena import Arena
from pipe.backends.cpu.sizes import weight_bytes
from pipe.backends.cpu.weights import load_weights
from pipe.engine.coordinator import Coordinator
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.io.direct import ReadPolicy
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from pipe.planning.hardware.disk import read_speed
from pipe.planning.planner import make_plan
from pipe.program.rewrites import with_paging
from pipe.protocol.request import Request
from pipe.settings import AUTO_ON_OFF, Settings
from pipe.settings.sampling import SamplingParams
from pipe.units import parse_size

STEPS = 32
DEPTHS = (4, 8, 16)  # reads in flight


def bandwidth(path: Path, read_bytes: int) -> float:
    return max(read_speed(path, read_bytes, depth) for depth in DEPTHS)


def decode(pipeline: Coordinator, seed: int) -> tuple[float, float]:
    """Returns the milliseconds and the missed bytes per token.

    Tokens are drawn almost evenly from the 1,000 likeliest.
    """
    sampling = SamplingParams(temperature=100, top_k=1000, top_p=1, min_p=0, seed=seed)
    tokens = pipeline.generate(
        Request(prompt=[seed + 1], max_tokens=STEPS + 1, sampling=sampling, speculate=False)
    )
    started = next(tokens).time
    before = pipeline.experts.stats().missed_bytes if pipeline.experts else 0
    *_, last = tokens
    missed = pipeline.experts.stats().missed_bytes - before if pipeline.experts else 0
    return 1000 * (last.time - started) / STEPS, missed / STEPS


def load_speed(checkpoint: Checkpoint) -> float:
    """Returns the bytes per second at which resident weights load, by direct reads into fresh memory."""
    model = load_model(checkpoint)
    tensors = with_paging(
        model.record(range(model.layer_count)), range(model.layer_count), rows_on_demand=True
    ).tensors
    started = time.perf_counter()
    load_weights(tensors, Arena(sum(map(weight_bytes, tensors))), ReadPolicy(tight=True), lambda _: None)
    return sum(tensor.nbytes for tensor in tensors) / (time.perf_counter() - started)


def measure(checkpoint: Checkpoint, ram: int, rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as running:

        def start(settings: Settings) -> Coordinator:
            return running.enter_context(run_plan(make_plan(checkpoint, settings)))

        resident = start(Settings(context=4096, parallel=1, experts="stage"))
        paged = {
            mode: start(Settings(context=4096, ram=ram, experts="ssd", prefetch=mode)) for mode in AUTO_ON_OFF
        }
        cache = paged["auto"].experts
        assert cache
        read_bytes = min(cache.pages.layers[min(cache.pages.layers)].part_bytes)
        for pipeline in (resident, *paged.values()):
            decode(pipeline, rounds)  # fills the cache, and lets `auto` decide
        for turn in range(rounds):
            note(f"round {turn + 1} of {rounds}")
            samples["disk, MB/s"].append(bandwidth(checkpoint.path, read_bytes) / 1e6)
            samples["disk in reads of 8 MiB, MB/s"].append(bandwidth(checkpoint.path, 8 << 20) / 1e6)
            samples["loading dense weights, MB/s"].append(load_speed(checkpoint) / 1e6)
            samples["resident decode, ms"].append(decode(resident, turn)[0])
            for mode, pipeline in paged.items():
                taken, missed = decode(pipeline, turn)
                samples[f"paged decode, prefetch {mode}, ms"].append(taken)
                samples["missed per token, MB"].append(missed / 1e6)
            speeds = [prefill_speed(pipeline, 512, seed=turn) for pipeline in (resident, paged["auto"])]
            samples["resident prefill of 512, tokens/s"].append(speeds[0])
            samples["paged prefill of 512, tokens/s"].append(speeds[1])
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file of one shard, such as bench.ling_shaped writes")
    parser.add_argument("--ram", default="1GiB")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    samples = measure(open_model(args.model), parse_size(args.ram, "--ram"), args.rounds)
    print_table(
        ["", "median (range)"], [[name, median_and_range(values)] for name, values in samples.items()]
    )
    # The disk's best round, since a slow one would flatter the cache.
    computing = median(samples["resident decode, ms"])
    reading = 1000 * median(samples["missed per token, MB"]) / max(samples["disk, MB/s"])
    print(f"\nA token computes for {computing:.1f} ms, and its misses take the disk {reading:.1f} ms")


if __name__ == "__main__":
    main()
