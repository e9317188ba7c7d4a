"""This strikes servers under load with seeded faults, and compares every stream with an undisturbed one.

    python -m bench.chaos MODEL [--faults 300] [--seed 1] [--setups machine needs-both spare-node]

MODEL is an MoE model in one GGUF file. The run exits 1 if a stream differs or fails, if the server hangs or
ends, or if its memory or descriptors have grown by the end.
"""

import argparse
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from bench.support import namespaces
from bench.support.report import note, print_table
from bench.support.serving.faults import BACK, Faults
from bench.support.serving.load import Load
from bench.support.serving.server import Server
from launch.server.memory import IDLE_SECONDS

SHARES = {"machine": 0.7, "needs-both": 0.22, "spare-node": 0.08}  # of the faults
MOST_GROWTH = 0.05
PROMPTS, TOKENS = ("Once upon a time", "def fibonacci(n):", "The capital of France"), 24

Menu = dict[str, tuple[float, Callable[[], None]]]  # each fault, with its weight


def _menu(setup: str, faults: Faults, dice: random.Random) -> Menu:
    def kill(words: str) -> Callable[[], None]:
        return partial(faults.kill, words)

    everywhere: Menu = {
        "a stage is killed": (2, kill("ray::StageActor")),
        "a stage is stopped": (1, faults.stop_a_stage),
        "the supervisor is killed": (1, kill("actors.supervisor.reaper")),
        "the model is touched": (1, faults.touch_the_model),
        "a copy is moved over the model": (1, faults.replace_the_model),
    }
    if setup == "machine":
        return everywhere | {
            "a stage is killed, and again in the restart": (1, faults.kill_a_stage_twice),
            "the pool is killed": (1, kill("ray::PoolActor")),
            "the expert cache is killed": (1, kill("ray::CacheActor")),
            "the raylet is killed": (1, kill("raylet/raylet")),
            "Ray's head is killed": (1, kill("gcs_server")),
            "Ray's folder is removed, and a stage killed": (1, faults.remove_rays_folder),
            "the template's process is killed": (1, faults.kill_the_template),
            "400 idle connections, and a stage killed": (1, faults.hold_connections),
            "200 connections send garbage": (1, faults.send_garbage),
            "16 bodies of 3 MB": (1, faults.send_large_bodies),
        }
    short: Menu = {"the cable is out for 1 to 4 s": (4, lambda: faults.pull_the_cable(dice.uniform(1, 4)))}
    if setup == "spare-node":
        return short | {"a node leaves, and is used again": (6, partial(faults.restart_a_node, BACK))}
    return (everywhere | short) | {
        "the cable is out for 5 to 30 s": (2, lambda: faults.pull_the_cable(dice.uniform(5, 30))),
        "the cable is out for 60 s": (0.5, partial(faults.pull_the_cable, 60)),
        "a node leaves, and is waited for": (2, partial(faults.restart_a_node, "waiting up to")),
    }


@contextmanager
def _serving(
    setup: str, model: Path, folder: Path
) -> Iterator[tuple[Server, list[namespaces.NamespaceNode]]]:
    words: list[str | Path] = [model, "-t", "1", "-c", "1024", "-np", "4"]
    size, log = model.stat().st_size, folder / "log"
    with ExitStack() as running:
        if setup == "machine":
            words += ["--devices", "cpu,cpu", "--experts", "pool", "--expert-cache", f"{size * 3 // 4}B"]
            environment = os.environ | {"TMPDIR": str(folder), "PIPE_CACHE": str(folder / "cache")}
            server, nodes = Server(words, log, None, environment, before=["prlimit", "--nofile=256"]), []
        else:
            cluster = running.enter_context(closing(namespaces.Cluster(folder)))
            nodes = [cluster.add("alpha"), cluster.add("beta")]
            cap = f"={size * 4 // 5}B" if setup == "needs-both" else ""
            words += ["--address", namespaces.GCS_ADDRESS, "--devices", f"alpha/cpu{cap},beta/cpu{cap}"]
            server = Server([*words, "--experts", "stage"], log, cluster.head)
        yield running.enter_context(closing(server)), nodes


def _holdings(server: Server, faults: Faults) -> tuple[int, int, int]:
    """Returns the idle server's anonymous memory and descriptors, and the count of its workers.

    That is the one process that no fault replaces.
    """
    time.sleep(3 * IDLE_SECONDS)
    memory = server.process.memory_info()
    workers = sum(len(faults.processes(f"ray::{kind}Actor")) for kind in ("Stage", "Pool", "Cache"))
    return memory.rss - memory.shared, server.process.num_fds(), workers


def run(setup: str, source: Path, count: int, seed: int) -> tuple[list[list[str]], list[str], bool]:
    """Returns a row for each kind of fault, one for the whole, and whether the server passed."""
    dice, seconds = random.Random(f"{seed} {setup}"), defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as folder:
        model = Path(shutil.copy(source, folder))
        with _serving(setup, model, Path(folder)) as (server, nodes):
            menu = _menu(setup, faults := Faults(server, model, nodes, dice), dice)
            # First each kind comes once, so that all code is loaded when the memory is first read.
            names = [*menu, *dice.choices(list(menu), [weight for weight, _ in menu.values()], k=count)][
                :count
            ]
            before = None
            with closing(Load(server, PROMPTS, TOKENS, pause=0.1)) as load:
                for number, name in enumerate(names, 1):
                    began = time.monotonic()
                    with ExitStack() as idle:
                        if name.endswith("used again"):
                            idle.enter_context(load.paused())
                        menu[name][1]()
                    load.await_progress()
                    seconds[name].append(time.monotonic() - began)
                    note(f"{setup}, {number} of {count}: {name}, {seconds[name][-1]:.1f} s")
                    time.sleep(dice.random())
                    if number in (len(menu), count):
                        with load.paused():
                            load.await_rest()
                            after = _holdings(server, faults)
                            before = before or after
            for problem in load.wrong:
                note(problem)
            lines = server.log.count("\n")
    assert before
    passed = not load.wrong and after[0] < (1 + MOST_GROWTH) * before[0] and after[1:] <= before[1:]
    changes = [
        f"{before[0] / 2**20:.1f} to {after[0] / 2**20:.1f}",
        *(f"{before[n]} to {after[n]}" for n in (1, 2)),
    ]
    rows = [
        [setup, name, str(len(own)), f"{statistics.median(own):.1f}", f"{max(own):.1f}"]
        for name, own in seconds.items()
    ]
    return rows, [setup, *map(str, (count, load.exact, len(load.wrong))), *changes, str(lines)], passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--faults", type=int, default=300, help="over all three setups")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--setups", nargs="+", choices=SHARES, default=list(SHARES))
    args = parser.parse_args()
    if args.setups != ["machine"] and (refusal := namespaces.refusal()):
        sys.exit(f"network namespaces cannot be made here, so give --setups machine: {refusal}")
    counts = {setup: max(round(SHARES[setup] * args.faults), 1) for setup in args.setups}
    rows, totals, passed = zip(
        *(run(setup, args.model, counts[setup], args.seed) for setup in counts), strict=True
    )
    columns = ["setup", "fault", "times", "until tokens came again: median, s", "longest"]
    print_table(columns, [row for own in rows for row in own])
    columns = [
        "setup",
        "faults",
        "exact streams",
        "others",
        "memory, MiB",
        "descriptors",
        "workers",
        "log lines",
    ]
    print_table(columns, list(totals))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
