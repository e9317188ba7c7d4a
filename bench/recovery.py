"""This kills actors and nodes under open streams, and times the recovery.

    python -m bench.recovery MODEL [--kills 50] [--lost-nodes 5]

MODEL must be an MoE model, so that there is a pool and a cache to kill.
"""

import argparse
import itertools
import os
import queue
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil

from actors.caller.runtime import run_on_ray
from bench.support import namespaces
from bench.support.report import median_and_range, note, print_table
from bench.support.serving.faults import titled
from launch.frontend.planning import plan_model
from pipe.engine.coordinator import Coordinator, Event
from pipe.protocol.request import Request, Token
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams

KINDS = ("Stage", "Pool", "Cache")
MOMENTS = ("idle", "prefill", "mid-stream")
STREAMS, PROMPT_TOKENS, NEW_TOKENS = 2, 96, 16
_PATIENCE_SECONDS = 300


class RecoveryOutcome(NamedTuple):
    """This is how long one recovery took, and what the streams answered."""

    noticed: float  # seconds from the kill to the outage
    resumed: float  # and to the first token from new workers
    answers: list[list[int]]


def disturb(coordinator: Coordinator, victim: psutil.Process | None, moment: str) -> RecoveryOutcome:
    """Kills the victim at that moment of a request. Raises unless every stream ends with all its tokens."""
    events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
    answers: list[list[Token]] = [[] for _ in range(STREAMS)]

    def submit(stream: int) -> None:
        prompt = random.Random(stream).choices(range(coordinator.plan.vocab_size), k=PROMPT_TOKENS)
        request = Request(prompt=prompt, max_tokens=NEW_TOKENS, sampling=SamplingParams(temperature=0))
        coordinator.submit(request, lambda event: events.put((stream, event)))

    def collect(tokens: int) -> None:
        while sum(map(len, answers)) < tokens:
            stream, event = events.get(timeout=_PATIENCE_SECONDS)
            if isinstance(event, Exception):
                raise event
            answers[stream].append(event)

    for stream in range(0 if moment == "idle" else STREAMS):
        submit(stream)
    if moment == "prefill":
        time.sleep(0.05)
    collect(NEW_TOKENS // 2 if moment == "mid-stream" else 0)
    killed = time.perf_counter()
    if victim:
        victim.kill()
        while not (coordinator.outage or coordinator.failure):
            time.sleep(0.002)
    noticed = time.perf_counter()
    for stream in range(STREAMS if moment == "idle" else 0):
        submit(stream)
    collect(STREAMS * NEW_TOKENS)
    if not all(len(tokens) == NEW_TOKENS and tokens[-1].finish for tokens in answers):
        raise RuntimeError("a token was lost or repeated")
    resumed = min(token.time for tokens in answers for token in tokens if token.time > noticed)
    return RecoveryOutcome(
        noticed - killed, resumed - killed, [[token.id for token in tokens] for tokens in answers]
    )


def kill_actors(model: str, kills: int) -> list[list[str]]:
    settings = Settings(devices="cpu,cpu", experts="pool", context=1024, micro_batch=32, cache_prompt=False)
    outcomes: dict[tuple[str, str], list[RecoveryOutcome]] = {}
    with run_on_ray(plan_model(model, settings)[1]) as coordinator:
        undisturbed = disturb(coordinator, None, "idle").answers
        for number, (moment, kind) in zip(range(kills), itertools.cycle(itertools.product(MOMENTS, KINDS))):
            below = psutil.Process().children(recursive=True)
            victim = random.Random(number).choice(titled(below, f"ray::{kind}Actor"))
            outcomes.setdefault((kind, moment), []).append(disturb(coordinator, victim, moment))
            note(f"kill {number + 1} of {kills}")
    rows = []
    for case, own in sorted(outcomes.items()):
        noticed, resumed, answers = zip(*own, strict=True)
        times = map(median_and_range, (noticed, resumed))
        rows.append([*case, str(len(own)), *times, str(answers.count(undisturbed))])
    return rows


def lose_a_node(model: Path) -> float:
    """Unplugs the second of two nodes. Returns the longest pause in the text that `pipe run` prints."""
    with tempfile.TemporaryDirectory() as folder, closing(namespaces.Cluster(Path(folder))) as cluster:
        head, other = cluster.add("alpha"), cluster.add("beta")
        where = [
            "--address",
            namespaces.GCS_ADDRESS,
            "--devices",
            "alpha/cpu,beta/cpu",
            "-t",
            "1",
            "-c",
            "1024",
        ]
        what = ["--raw", "-p", "Once upon a time", "--ignore-eos", "-n", "100"]
        command = head.command([sys.executable, "-m", "launch", "run", model, *where, *what])
        with subprocess.Popen(command, env=head.environment, stdout=subprocess.PIPE) as run:
            assert run.stdout
            os.read(run.stdout.fileno(), 1)
            heard = [time.perf_counter()]
            other.unplug()
            while os.read(run.stdout.fileno(), 4096):
                heard.append(time.perf_counter())
        if run.returncode:
            raise RuntimeError("the stream did not outlast the node")
    return max(later - earlier for earlier, later in itertools.pairwise(heard))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--kills", type=int, default=50, help="in all, over each kind of actor and moment")
    parser.add_argument("--lost-nodes", type=int, default=5, help="each from a new cluster in namespaces")
    arguments = parser.parse_args()
    rows = kill_actors(str(arguments.model), arguments.kills) if arguments.kills else []
    if arguments.lost_nodes and (refusal := namespaces.refusal()):
        note(f"no node is lost, since namespaces cannot be made here: {refusal}")
    elif arguments.lost_nodes:
        pauses = [lose_a_node(arguments.model.absolute()) for _ in range(arguments.lost_nodes)]
        rows.append(["node", "mid-stream", str(len(pauses)), "", median_and_range(pauses), ""])
    print_table(("lost", "when", "times", "noticed, s", "resumed, s", "same tokens as undisturbed"), rows)


if __name__ == "__main__":
    main()
