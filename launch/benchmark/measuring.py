"""This runs a sweep on real pipelines, one after another."""

import logging
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from launch.benchmark.bandwidth import peak_bandwidths
from launch.benchmark.figures import MeasuredRun, PipelineFacts, Row, speed, summarize
from launch.benchmark.sweep import Case, Setup, Sweep, check_micro_batches, doubling_to
from launch.benchmark.throughput import check_room, timed_run
from launch.benchmark.trace import Trace
from launch.frontend.planning import ModelName, Planner, open_planner
from launch.frontend.startup import run_plan
from pipe.backends.cuda.device.discovery import Simulation, machine
from pipe.engine.coordinator import Coordinator
from pipe.errors import InputError, PipelineError
from pipe.experts.cache import ExpertCache
from pipe.planning.plan import Plan
from pipe.protocol.messages import BatchTiming
from pipe.settings import Settings

log = logging.getLogger("pipe")

_READING_SECONDS = 0.002


def plan_sweep(model: ModelName, settings: Settings, sweep: Sweep) -> dict[Setup, Plan]:
    """Returns a plan for each setup, so that whatever must be refused is refused before anything runs."""
    _, planner = open_planner(model, settings)
    if settings.plan or settings.manual.places_anything:
        if sweep.stages:
            raise InputError("--stages moves layers, so it cannot go with --plan or a placement by hand")
        plans = {setup: _plan(planner, settings, sweep, setup) for setup in sweep.setups([0])}
    else:
        plans = _plan_stages(planner, settings, sweep)
    for plan in plans.values():
        plan.require_fit()
        for case in sweep.cases:
            check_room(plan, case.prompt, case.steps, case.sequences)
            check_micro_batches(case, len(plan.stages), plan.links[0].slots)
    return plans


def simulated_gpus(plans: Iterable[Plan]) -> Simulation | None:
    return machine().simulation() if any(stage.gpu_uuid for plan in plans for stage in plan.stages) else None


def measure(setup: Setup, plan: Plan, sweep: Sweep, trace: Trace | None) -> Generator[Row, None, None]:
    peaks = peak_bandwidths(plan) if any(case.steps for case in sweep.cases) else []
    names = [plan.stage_name(index) for index in range(len(plan.stages))]
    with run_plan(plan) as coordinator:
        for case in sweep.cases:
            coordinator.fix_micro_batches(case.micro_batches)
            log.info("%s: warming up", case)
            _sample(coordinator, case, seed=0)
            samples = []
            for number in range(1, sweep.repetitions + 1):
                samples.append(_sample(coordinator, case, number))
                rate = speed(case, samples[-1].run)
                log.info("%s: run %d of %d, %.1f tokens/s", case, number, sweep.repetitions, rate)
            if trace:
                traced = _sample(coordinator, case, sweep.repetitions + 1, traced=True)
                hosts = [stage.host for stage in plan.stages]
                gpus, title = simulated_gpus([plan]), f"{case}, {len(names)} stage(s)"
                busy = gpus.busy(traced.run.submitted, traced.run.ended) if gpus else ()
                trace.add(f"simulation: {title}" if gpus else title, traced, names, hosts, busy)
            pipeline = PipelineFacts(
                plan.capacity.micro_batch_tokens, setup.cache_bytes, partial(_bytes_read, plan, case), peaks
            )
            yield summarize(case, pipeline, samples)


def _plan_stages(planner: Planner, settings: Settings, sweep: Sweep) -> dict[Setup, Plan]:
    """Plans for each number of stages.

    Each stage keeps its threads as others are left out, so that one more stage is one more device.
    """
    first = sweep.setups([0])[0]
    entries = [stage.entry for stage in _plan(planner, settings, sweep, first).stages]
    counts = sweep.stages or doubling_to(len(entries))
    if counts[-1] > len(entries):
        if len(set(entries)) > 1 or not entries[0].endswith("cpu"):
            raise InputError(f"--stages {counts[-1]} needs as many --devices, and there are {len(entries)}")
        entries = entries[:1] * counts[-1]
    if len(counts) > 1:
        whole = _plan(planner, replace(settings, devices=",".join(entries[: counts[-1]])), sweep, first)
        threads = min((stage.threads for stage in whole.stages if stage.device == "cpu"), default=None)
        settings = replace(settings, threads=settings.threads or threads)
    plans = {}
    for setup in sweep.setups(counts):
        plan = _plan(planner, replace(settings, devices=",".join(entries[: setup.stages])), sweep, setup)
        if plan.fits or sweep.stages or setup.stages == counts[-1]:
            plans[setup] = plan
        else:
            log.info("%d stage(s) are left out, since the model does not fit on them", setup.stages)
    return plans


def _plan(planner: Planner, settings: Settings, sweep: Sweep, setup: Setup) -> Plan:
    if not settings.plan:
        settings = replace(settings, parallel=sweep.sequences)
    settings = replace(settings, micro_batch=setup.micro_batch_tokens, expert_cache=setup.cache_bytes)
    plan = planner(settings)
    if settings.context is None and not settings.plan and plan.context < sweep.context:
        plan = planner(replace(settings, context=sweep.context))
    return plan


def _sample(coordinator: Coordinator, case: Case, seed: int, traced: bool = False) -> MeasuredRun:
    timings: list[BatchTiming] = []
    breaks = coordinator.stats().breaks
    with ExitStack() as watching:
        watching.callback(coordinator.watch(timings.append))
        cache = coordinator.experts
        reads = watching.enter_context(_disk_reads(cache)) if traced and cache else ()
        run = timed_run(coordinator, case.prompt, case.steps, case.sequences, seed=seed)
    if coordinator.stats().breaks != breaks:
        raise PipelineError(f"{case}: a worker died during the run, so its time means nothing")
    return MeasuredRun(run, timings, reads)


@contextmanager
def _disk_reads(cache: ExpertCache) -> Iterator[Sequence[tuple[float, int]]]:
    readings, over = [(time.monotonic(), cache.stats().bytes_read)], threading.Event()

    def keep_reading() -> None:
        while not over.wait(_READING_SECONDS):
            readings.append((time.monotonic(), cache.stats().bytes_read))

    thread = threading.Thread(target=keep_reading, name="pipe-trace", daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        over.set()
        thread.join()
        readings.append((time.monotonic(), cache.stats().bytes_read))


def _bytes_read(plan: Plan, case: Case, stage: int, timing: BatchTiming) -> float:
    rows = timing.decode_tokens
    return plan.stages[stage].cost.bytes_read(rows, rows, case.prompt + case.steps // 2)
