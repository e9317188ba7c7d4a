"""This simulates decoding on a GPU that holds a share of the experts: in the VRAM cache, or as whole layers.

The GPU computes nothing: its kernels and copies take the modelled times of an RTX 3090, and its routes are
replayed from a recording of this model on a licence, Python code and a manual. The rest is real and takes its
real time: the engine, the VRAM cache, and the pool, which computes every miss on this machine's CPU.
The simulation's own work makes requests reach the pool late. That delay is measured and taken off every side;
`decode_uncorrected` keeps it. Run it on an idle machine: the clock needs a core to itself.
"""

import argparse
import json
import math
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from bench.expert_hits import parse_share
from bench.gpu.vram_share import VramShares
from bench.support.real_routes import sample_routes
from bench.support.report import note, print_table
from launch.benchmark.throughput import DECODE_PROMPT, timed_run
from launch.frontend.startup import run_plan
from pipe.backends.cuda import loading
from pipe.backends.cuda.device.discovery import open_driver
from pipe.engine.coordinator import Coordinator
from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from pipe.planning.hardware.host import probe_host
from pipe.planning.hardware.measured import cpu_name
from pipe.planning.plan import Plan
from pipe.settings import MAX_THREADS, Settings
from tests.support.emulator.machine import CLOCKED, emulated_gpus

LABEL = "Simulation: the GPU's times are modelled and its routes replayed. The pool and the host are real."
CACHE, WHOLE, BASELINE = "VRAM cache", "whole layers", "whole layers, cut graphs"
TOKENS_PER_TEXT, TOKENS_PER_TURN = 208, 24


class _Side(NamedTuple):
    """This is one running pipeline of the comparison."""

    coordinator: Coordinator
    gpu: Any  # its ClockedDriver


def measure(name: str, share: float, threads: int) -> dict[str, Any]:
    texts = sample_routes(load_model(open_model(name)), TOKENS_PER_TEXT).values()
    routes = np.concatenate([np.stack(list(text.values()), axis=1) for text in texts])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        np.save(path := f"{folder}/routes.npy", routes)
        gpu = CLOCKED._replace(routes=path)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ |= emulated_gpus(gpu, gpu._replace(has_flags=False)) | {"PIPE_CACHE": folder}
        settings = Settings(
            devices="cuda:0", threads=threads, context=256, parallel=1, speculation="off", runtime="local"
        )
        shares = VramShares(name, settings)
        whole = shares.whole_layers(settings, math.ceil(share * shares.moe_layers))  # never fewer experts
        plans = {
            CACHE: shares.plan(shares.capped(shares.bytes_for(share))),
            WHOLE: shares.plan(whole),
            BASELINE: shares.plan(replace(whole, devices="cuda:1")),
        }
        sides = {side: _start(plan, shares.checkpoint, running) for side, plan in plans.items()}
        turns = len(routes) // (DECODE_PROMPT + TOKENS_PER_TURN)
        speeds = _take_turns(sides, turns)
        results = {
            side: {"experts_in_vram": shares.share(plans[side])} | speeds[side] | _counts(coordinator)
            for side, (coordinator, _) in sides.items()
        }
    return {
        "simulation": LABEL,
        "model": Path(name).name,
        "cpu": cpu_name(),
        "pool_threads": threads,
        "tokens": turns * TOKENS_PER_TURN,
        "sides": results,
        "speed_up": results[CACHE]["decode"] / results[BASELINE]["decode"],
    }


def _start(plan: Plan, checkpoint: Checkpoint, running: ExitStack) -> _Side:
    gpu: Any = open_driver(plan.stages[0].gpu_uuid)
    with patch.object(loading, "open_driver", lambda _: gpu):
        return _Side(running.enter_context(run_plan(plan, checkpoint)), gpu)


def _take_turns(sides: Mapping[str, _Side], turns: int) -> dict[str, dict[str, float]]:
    """Returns each side's speed. Its GPU goes on through the recording, so the cache sees no token twice."""
    seconds, late = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0.0)
    for turn in range(turns):
        speeds = []
        for name, side in sides.items():
            taken, delay = _decode(side, turn)
            seconds[name], late[name] = seconds[name] + taken, late[name] + delay
            speeds.append(f"{TOKENS_PER_TURN / (taken - delay):.1f}")
        note(f"turn {turn + 1} of {turns}: {', '.join(speeds)} tokens/s")
    tokens = turns * TOKENS_PER_TURN
    return {
        side: {"decode": tokens / (own - late[side]), "decode_uncorrected": tokens / own}
        for side, own in seconds.items()
    }


def _decode(side: _Side, seed: int) -> tuple[float, float]:
    """Returns the seconds of one turn's decoding, and those of them by which requests were late."""
    late: list[float] = []  # after each micro-batch, of which the first is the prompt
    unwatch = side.coordinator.watch(lambda _: late.append(side.gpu.late_seconds))
    run = timed_run(side.coordinator, DECODE_PROMPT, TOKENS_PER_TURN, seed=seed)
    unwatch()
    return run.ended - run.prompts_done, late[-1] - late[0]


def _counts(coordinator: Coordinator) -> dict[str, float]:
    if not coordinator.experts:
        return {"hits": 1, "copies_per_token": 0, "pool_ms_per_token": 0}
    experts, engine = coordinator.experts.stats(), coordinator.stats()
    return {
        "hits": experts.vram_hits / (experts.vram_hits + experts.hits + experts.misses),
        "copies_per_token": experts.vram_copies / engine.generated_tokens,
        "pool_ms_per_token": 1e3 * engine.pool_busy_seconds / engine.generated_tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_offload", description=__doc__)
    add = parser.add_argument
    add("model", help="an MoE model with trained weights, which fits in RAM three times")
    add("--share", type=parse_share, default=0.2, help="of the experts that VRAM holds (default: 0.2)")
    add("--threads", type=int, help="of the pool (default: all cores but one, which runs the clock)")
    add("--json", action="store_true")
    args = parser.parse_args()
    threads = max(probe_host().cores - 1, 1) if args.threads is None else args.threads
    if not 1 <= threads <= MAX_THREADS:
        parser.error(f"--threads must be from 1 to {MAX_THREADS}")
    try:
        result = measure(args.model, args.share, threads)
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    if args.json:
        print(json.dumps(result))
        return
    print(LABEL)
    slowest = result["sides"][BASELINE]["decode"]
    cells = "{experts_in_vram:.1%} {hits:.1%} {copies_per_token:.2f} {decode:.1f}"
    print_table(
        ["placement", "experts in VRAM", "hits", "copies a token", "tokens/s", "ratio"],
        [
            [side, *cells.format(**own).split(), f"{own['decode'] / slowest:.2f}x"]
            for side, own in result["sides"].items()
        ],
    )


if __name__ == "__main__":
    main()
