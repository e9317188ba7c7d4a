"""This times two one-core stages against one: on Ray, over TCP, in simulation, and beside llama.cpp's RPC."""

import argparse
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

from bench.support import llama_cpp
from bench.support.report import note, print_table
from bench.support.turns import Speeds
from launch.benchmark.figures import speed
from launch.benchmark.simulating import simulated_sample
from launch.benchmark.sweep import Case
from launch.benchmark.throughput import DECODE_PROMPT, prefill_speed, timed_run
from launch.frontend.startup import run_plan
from pipe.engine.coordinator import Coordinator
from pipe.formats.locate import open_model
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.transport.network import LINKS

PROMPT = Case(2048)
CHUNKS = (128, 256, 512)
# On one stage, on two, and the turns per round. Short turns keep drift out of a ratio near 1.
WORK = {
    "a prompt of 2,048 tokens": (PROMPT, PROMPT, 1),
    "decode, 8 sequences per stage": (Case(DECODE_PROMPT, 48, 8), Case(DECODE_PROMPT, 48, 16), 1),
    "decode, one stream": (Case(DECODE_PROMPT, 24), Case(DECODE_PROMPT, 24), 4),
}


def ours(pipeline: Coordinator, case: Case, seed: int) -> float:
    return speed(case, timed_run(pipeline, case.prompt, case.steps, case.sequences, seed=seed))


def theirs(binaries: Path, model: Path, servers: str, chunk: int, case: Case, seed: int) -> float:
    prefill, decode = llama_cpp.batched_speeds(
        binaries, model, servers, chunk, case.prompt, case.steps, case.sequences
    )
    return decode if case.steps else prefill


def simulated_ratio(one: Coordinator, two: Coordinator, alone: Case, shared: Case) -> str:
    first, second = (
        speed(
            case,
            simulated_sample(
                one.plan, len(side.plan.stages), side.plan.capacity.micro_batch_tokens, case
            ).run,
        )
        for side, case in ((one, alone), (two, shared))
    )
    return f"{second / first:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "--llama-cpp", type=Path, help="the folder of llama-batched-bench and ggml-rpc-server"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="take only the kinds of work whose names hold this")
    args = parser.parse_args()
    works = {name: work for name, work in WORK.items() if args.only in name}

    checkpoint, speeds = open_model(args.model), Speeds()
    with ExitStack() as running:

        def start(devices: str, chunk: int | None = None, links: str = "auto") -> Coordinator:
            plan = make_plan(checkpoint, Settings(devices=devices, threads=1, micro_batch=chunk))
            with mock.patch.dict(os.environ, {LINKS: links}):
                pipeline = running.enter_context(run_plan(plan))
            prefill_speed(pipeline, 128)
            return pipeline

        if any(alone == PROMPT for alone, _, _ in works.values()):
            one = max((start("cpu", chunk) for chunk in CHUNKS), key=lambda each: ours(each, PROMPT, 0))
        else:
            one = start("cpu")
        two, tcp = start("cpu,cpu"), start("cpu,cpu", links="tcp")
        chunks = one.plan.capacity.micro_batch_tokens, two.plan.capacity.micro_batch_tokens
        note(f"chunks of {chunks[0]} are best for one stage; two stages use {chunks[1]}")
        servers = running.enter_context(llama_cpp.rpc_servers(args.llama_cpp, 2)) if args.llama_cpp else ""
        peer = partial(theirs, args.llama_cpp, checkpoint.path)
        for _ in range(args.rounds):
            for work, (alone, shared, turns) in works.items():
                sides = {"one": (one, alone), "two": (two, shared), "tcp": (tcp, shared)}
                speeds.take(work, {name: partial(ours, *side) for name, side in sides.items()}, turns)
                if servers:
                    peers = {"peer": ("", chunks[0], alone), "rpc": (servers, chunks[1], shared)}
                    speeds.take(work, {name: partial(peer, *side) for name, side in peers.items()})
        simulated = {work: simulated_ratio(one, two, *cases[:2]) for work, cases in works.items()}

    def row(work: str, one: str, two: str) -> list[str]:
        return [work, speeds.cell(work, one), speeds.cell(work, two), speeds.ratio(work, two, one)]

    print_table(
        ["work", "one stage", "two stages", "ratio", "simulated", "TCP over shared memory"],
        [[*row(work, "one", "two"), simulated[work], speeds.ratio(work, "tcp", "two")] for work in works],
    )
    if servers:
        print_table(
            ["work", "llama.cpp, one core", "two RPC servers", "ratio", "pipe's two over those"],
            [[*row(work, "peer", "rpc"), speeds.ratio(work, "two", "rpc")] for work in works],
        )


if __name__ == "__main__":
    main()
