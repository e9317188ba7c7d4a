"""This measures pipe and llama.cpp's RPC on two hosts that are 1 ms and 20 ms apart, there and back.

    python -m bench.two_hosts MODEL --llama-cpp FOLDER

The hosts are network namespaces of this machine, with one thread each, on a simulated gigabit line. Both
programs get the same layers on each host. FOLDER needs llama-batched-bench and ggml-rpc-server.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from bench.support import namespaces
from bench.support.namespaces import NamespaceNode
from bench.support.report import median_and_range, note, print_table

PROMPT, SHORT_PROMPT, STEPS, STREAMS = 512, 16, 48, 8
WORKS = (f"prefill of {PROMPT}", "decode, 1 stream", f"decode, {STREAMS} streams")
_RPC_PORT = "50052"


def _output(node: NamespaceNode, *command: str | Path) -> str:
    if (done := node.run(*command)).returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def measure_pipe(head: NamespaceNode, model: Path) -> tuple[list[float], dict[str, Any]]:
    """Returns the speed of each work, and the plan."""
    where = f"--address {namespaces.GCS_ADDRESS} --devices alpha/cpu,beta/cpu --stages 2 -t 1"
    what = f"-p {PROMPT} -n {STEPS} -np 1,{STREAMS} -r 1 --speculation off --json"
    report = json.loads(
        _output(head, sys.executable, "-m", "launch", "bench", model, *f"{where} {what}".split())
    )
    return [row["tokens_per_second"] for row in report["results"]], report["plan"]


def measure_rpc(head: NamespaceNode, program: Path, model: Path, flags: str) -> list[float]:
    def rows(work: str) -> list[dict[str, float]]:
        words = f"-t 1 -c 2048 {flags} {work} --output-format jsonl".split()
        lines = _output(head, program, "-m", model, *words).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    decodes = rows(f"-npp {SHORT_PROMPT} -ntg {STEPS} -npl 1,{STREAMS}")
    return [rows(f"-npp {PROMPT} -ntg 1 -npl 1")[0]["speed_pp"], *(row["speed_tg"] for row in decodes)]


def compare(model: Path, llama: Path, round_trip: float, rounds: int) -> list[list[str]]:
    speeds: defaultdict[str, list[list[float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, closing(namespaces.Cluster(Path(folder))) as cluster:
        head, other = cluster.add("alpha"), cluster.add("beta", round_trip=round_trip)
        serve = other.command([llama / "ggml-rpc-server", "-t", "1", "-H", other.address, "-p", _RPC_PORT])
        quiet = subprocess.DEVNULL
        server = subprocess.Popen(serve, env=other.environment, stdout=quiet, stderr=quiet)
        for _ in range(rounds):
            ours, plan = measure_pipe(head, model)
            speeds["pipe"].append(ours)
            first, last = plan["stages"][1]["layers"]
            for flash in ("off", "on"):
                flags = (
                    f"--rpc {other.address}:{_RPC_PORT} -ngl {last - first + 2} -fa {flash}"  # and the head
                )
                speeds[flash].append(measure_rpc(head, llama / "llama-batched-bench", model, flags))
            note(
                f"{1000 * round_trip:g} ms: " + ", ".join(f"{name} {own[-1]}" for name, own in speeds.items())
            )
    server.wait()
    link, estimate = plan["link_speeds"][1], plan["estimate"]
    latency, rate = 2000 * link["latency_seconds"], 8e-6 * link["bytes_per_second"]
    note(f"the survey found {latency:.2f} ms and {rate:.0f} Mbit/s")
    estimates = [f"{estimate[f'{kind}_tokens_per_second']:.1f}" for kind in ("prefill", "decode")]
    rows = []
    for number, (work, estimated) in enumerate(zip(WORKS, [*estimates, ""], strict=True)):
        ours, *settings = ([each[number] for each in own] for own in speeds.values())
        theirs = max(settings, key=median)
        cells = median_and_range(ours), median_and_range(theirs), f"{median(ours) / median(theirs):.2f}x"
        rows.append([f"{1000 * round_trip:g} ms", work, *cells, estimated])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-cpp", required=True, type=Path, help="the folder of its programs")
    parser.add_argument("--round-trips", type=float, nargs="+", default=[1, 20], help="in ms")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if refusal := namespaces.refusal():
        sys.exit(f"network namespaces cannot be made here: {refusal}")
    model, llama = args.model.absolute(), args.llama_cpp.absolute()
    rows = [row for each in args.round_trips for row in compare(model, llama, each / 1000, args.rounds)]
    print_table(["round trip", "work", "pipe, tokens/s", "llama.cpp's RPC", "ratio", "pipe's estimate"], rows)


if __name__ == "__main__":
    main()
