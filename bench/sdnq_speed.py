"""This times decode of an SDNQ int8 model beside transformers: same folder, same threads, taking turns."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.sdnq_parity import MODEL, SETTINGS, model_folder
from bench.support.report import note, print_table
from bench.support.sdnq_package import Release, release
from bench.support.turns import Speeds
from launch.benchmark.throughput import decode_speed
from launch.frontend.startup import run_plan
from pipe.formats.locate import open_model
from pipe.planning.planner import make_plan
from pipe.settings import Settings

PEER_TOKENS, OWN_TOKENS = 16, 128  # pipe's context grows longer, which counts against it
PEER_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@torch.inference_mode()
def peer_speed(model: Any, tokens: int, seed: int) -> float:
    """Returns transformers' tokens/s in a bare loop with a KV cache, without the overhead of `generate`."""
    step = model(torch.tensor([[seed + 1]]), use_cache=True)
    start = time.perf_counter()
    for _ in range(tokens):
        step = model(step.logits[:, -1].argmax(-1, keepdim=True), past_key_values=step.past_key_values)
    return tokens / (time.perf_counter() - start)


def compare(sdnq: Release, folder: Path, threads: int, turns: int) -> list[list[str]]:
    speeds, checkpoint = Speeds(), open_model(folder)
    peers = {name: sdnq.load(folder, dtype) for name, dtype in PEER_TYPES.items()}
    settings = Settings(devices="cpu", threads=threads, speculation="off")
    with run_plan(make_plan(checkpoint, settings), checkpoint) as coordinator:
        decode_speed(coordinator, PEER_TOKENS)
        for name, model in peers.items():
            note(f"warming up transformers in {name}")
            peer_speed(model, 2, 0)
        sides: dict[str, Callable[[int], float]] = {
            "pipe": lambda seed: decode_speed(coordinator, OWN_TOKENS, seed=seed),
            **{name: partial(peer_speed, model, PEER_TOKENS) for name, model in peers.items()},
        }
        speeds.take("decode", sides, turns)
    cell = partial(speeds.cell, "decode")
    return [[name, cell("pipe"), cell(name), speeds.ratio("decode", "pipe", name)] for name in peers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="an unquantized folder or hub name")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--eager", action="store_true", help="without torch.compile, which sdnq prefers")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    sdnq = release(compiled=not args.eager)
    with tempfile.TemporaryDirectory() as scratch:
        sdnq.quantize(model_folder(args.model), Path(scratch), SETTINGS["int8"])
        rows = compare(sdnq, Path(scratch), args.threads, args.turns)
    print_table(["transformers in", "pipe, tokens/s", "transformers, tokens/s", "ratio"], rows)


if __name__ == "__main__":
    main()
