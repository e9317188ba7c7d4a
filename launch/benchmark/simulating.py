"""This runs a sweep as a simulation: the plan's predicted work, divided evenly among any number of stages."""

import logging
from collections.abc import Generator

from launch.benchmark.figures import MeasuredRun, PipelineFacts, Row, summarize
from launch.benchmark.sweep import Case, Setup, Sweep, check_micro_batches
from launch.benchmark.throughput import Run
from launch.benchmark.trace import Trace
from pipe.errors import InputError
from pipe.planning.cost.estimate import link_seconds
from pipe.planning.plan import Plan
from pipe.protocol.sizes import micro_batches_in_flight
from pipe.scheduler.simulation import Arrival, BatchLoad, simulate
from pipe.units import ceil_div

DEFAULT_CHUNK = 128
MAX_STAGE_STEPS = 5_000_000  # of tokens or chunks, in one test


def check_size(sweep: Sweep, counts: list[int]) -> None:
    if sweep.caches:
        raise InputError("--simulate knows nothing of a cache's hits, so it takes no --expert-cache")
    for case in sweep.cases:
        check_micro_batches(case, counts[0], micro_batches_in_flight(counts[0]))
        chunks = case.prompt // min(sweep.micro_batch_tokens or [DEFAULT_CHUNK]) + 1
        if (steps := counts[-1] * case.sequences * (chunks + case.steps)) > MAX_STAGE_STEPS:
            raise InputError(f"{case}: {steps:,} steps to simulate; the limit is {MAX_STAGE_STEPS:,}")


def simulate_setup(setup: Setup, plan: Plan, sweep: Sweep, trace: Trace | None) -> Generator[Row, None, None]:
    for case in sweep.cases:
        logging.getLogger("pipe").info("simulating %s on %d stage(s)", case, setup.stages)
        micro_batch_tokens = setup.micro_batch_tokens or DEFAULT_CHUNK
        sample = simulated_sample(plan, setup.stages, micro_batch_tokens, case)
        if trace:
            names = [f"stage {index}" for index in range(setup.stages)]
            trace.add(f"simulation: {case}, {setup.stages} stage(s)", sample, names, [0] * setup.stages)
        yield summarize(case, PipelineFacts(micro_batch_tokens, None), [sample])


def simulated_sample(plan: Plan, stages: int, micro_batch_tokens: int, case: Case) -> MeasuredRun:
    whole_seconds: dict[BatchLoad, float] = {}

    def stage_seconds(stage: int, load: BatchLoad) -> float:
        if load not in whole_seconds:
            sequences = load.decode_tokens + ceil_div(load.prompt_tokens, case.prompt)
            shape = (load.tokens, sequences, load.context_tokens // sequences)
            whole_seconds[load] = sum(each.cost.seconds(*shape) for each in plan.stages)
        return whole_seconds[load] / stages

    link = max(link_seconds(plan, number, 1) for number in range(len(plan.links)))
    workload = [Arrival(case.prompt, case.steps + 1)] * case.sequences
    outcome = simulate(
        stages, stage_seconds, workload, lambda *_: link, micro_batch_tokens, case.micro_batches
    )
    return MeasuredRun(Run(0.0, case.prompt, outcome.token_times), outcome.timings)
