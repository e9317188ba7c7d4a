"""This measures the coordinator's CPU time for each micro-batch, and how busy it keeps simulated stages.

No stage runs. Of MODEL, only the header is read, for a plan's sizes.
"""

import argparse
import random
import time
from collections import deque
from collections.abc import Callable
from statistics import mean

from bench.support.report import median_and_range, print_table
from pipe.engine.dispatcher import Dispatcher, plan_limits
from pipe.engine.request_state import RequestState
from pipe.formats.locate import open_model
from pipe.planning.plan import Plan
from pipe.planning.planner import make_plan
from pipe.protocol.messages import BatchResult, Sample, StageTimes, decode, encode
from pipe.protocol.request import Request
from pipe.scheduler.scheduler import Scheduler
from pipe.scheduler.sequence import Batch, Sequence
from pipe.scheduler.simulation import Arrival, simulate
from pipe.settings import Settings

PROMPT_TOKENS, NEW_TOKENS = 1000, 256
SIMULATED_SEQUENCES = 64

Step = Callable[[], int]  # sends what it can and takes one micro-batch back; returns its prompt tokens


def prompts(plan: Plan) -> list[list[int]]:
    """Returns prompts of unequal lengths, so that they need their new blocks at different steps."""
    generator, ids = random.Random(0), range(plan.vocab_size)
    return [generator.choices(ids, k=PROMPT_TOKENS + index) for index in range(plan.parallel)]


def scheduler_step(plan: Plan) -> Step:
    """Makes micro-batches with their block tables, retires them and extends their sequences."""
    scheduler = Scheduler(plan_limits(plan))
    in_flight: deque[Batch] = deque()
    for prompt in prompts(plan):
        scheduler.add(Sequence(prompt))

    def step() -> int:
        in_flight.extend(iter(scheduler.next_batch, None))
        scheduler.retire(batch := in_flight.popleft())
        for sequence in batch.sequences:
            if sequence.done == len(sequence.tokens):
                scheduler.extend(sequence, 7)
        return batch.prompt_tokens

    return step


def dispatcher_step(plan: Plan) -> Step:
    """Returns a step that schedules, encodes the micro-batch, decodes a result and hands out its tokens."""
    dispatcher, stages = Dispatcher(plan), len(plan.stages)
    dispatcher.fix_micro_batches(stages)
    results: deque[bytes] = deque()
    for prompt in prompts(plan):
        dispatcher.add(RequestState(Request(prompt=prompt, speculate=False), lambda event: None, None))
    times = [StageTimes(0.0, 0.0, 1.0, 1e-4, 0.0, 0.0)] * stages
    answers = [
        encode(BatchResult([Sample(7, None, [])] * rows, times=times))[0] for rows in range(plan.parallel + 1)
    ]

    def step() -> int:
        before = dispatcher.stats().prompt_tokens
        for batch in dispatcher.micro_batches():
            encode(batch)
            results.append(answers[len(batch.sample_requests)])
        result = decode(results.popleft(), ())
        assert isinstance(result, BatchResult)
        dispatcher.absorb(result, ())
        while dispatcher.outbox:
            dispatcher.outbox.popleft()()
        return dispatcher.stats().prompt_tokens - before

    return step


def microseconds(plan: Plan, step: Step) -> float:
    """Returns a step's CPU time, once all prefill is over."""
    unread = sum(map(len, prompts(plan)))
    while unread:
        unread -= step()
    started, steps = time.thread_time(), NEW_TOKENS * len(plan.stages)
    for _ in range(steps):
        step()
    return (time.thread_time() - started) / steps * 1e6


def simulated_busy(stages: int) -> float:
    """Returns the stages' busy share, if a stage takes 2 ms and 0.5 ms for each token, and a link 0.1 ms."""
    outcome = simulate(
        stages,
        lambda stage, load: 0.002 + 0.0005 * load.tokens,
        [Arrival(128, NEW_TOKENS)] * SIMULATED_SEQUENCES,
        lambda link, load: 0.0001,
        micro_batch_tokens=128,
    )
    return mean(outcome.busy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    checkpoint, rows = open_model(args.model), []
    for stages in args.stages:
        settings = Settings(
            devices=",".join(["cpu"] * stages),
            context=args.sequences * 4 * (PROMPT_TOKENS + args.sequences),  # so that nothing is preempted
            parallel=args.sequences,
            micro_batch=512,
            ram=1 << 42,
            imagine=True,
        )
        plan = make_plan(checkpoint, settings)
        times = [
            median_and_range([microseconds(plan, make_step(plan)) for _ in range(args.rounds)])
            for make_step in (scheduler_step, dispatcher_step)
        ]
        rows.append([str(stages), f"{args.sequences / stages:.0f}", *times, f"{simulated_busy(stages):.1%}"])
    timed = ["scheduler, microseconds", "with headers and tokens"]
    simulated = f"busy in simulation, {SIMULATED_SEQUENCES} sequences"
    print_table(["stages", "decodes per micro-batch", *timed, simulated], rows)


if __name__ == "__main__":
    main()
