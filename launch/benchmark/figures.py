"""This turns the runs of one test into its row of results. Measured and simulated runs go the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from launch.benchmark.sweep import Case
from launch.benchmark.throughput import Run
from pipe.protocol.messages import BatchTiming

BytesRead = Callable[[int, BatchTiming], float]  # by a stage, in one micro-batch


class MeasuredRun(NamedTuple):
    """This is one run of a test, with the timing of each of its micro-batches."""

    run: Run
    timings: list[BatchTiming]
    disk_reads: Sequence[tuple[float, int]] = ()  # the cache's count of bytes, at some instants


@dataclass
class Row:
    """A row is the result of one test on one pipeline. Its fields are the keys of the JSON format."""

    test: str
    tokens: int  # of the prompt, or the steps of each sequence
    sequences: int
    depth: int
    micro_batches: int | None
    stages: int
    micro_batch: int
    expert_cache: int | None
    tokens_per_second: float
    samples: list[float]
    first_token_s: float
    gap_p50_s: float | None
    gap_p99_s: float | None
    busy: list[float]
    pool_busy: float
    gb_per_second: list[float] | None
    peak_gb_per_second: list[float | None] | None
    efficiency: float | None = None


class PipelineFacts(NamedTuple):
    """This is what a row must know of the pipeline that it was taken on."""

    micro_batch: int
    expert_cache: int | None
    bytes_read: BytesRead | None = None
    peaks: Sequence[float | None] = ()  # bytes per second, for each stage


def summarize(case: Case, pipeline: PipelineFacts, samples: Sequence[MeasuredRun]) -> Row:
    runs = [sample.run for sample in samples]
    speeds = [speed(case, run) for run in runs]
    gaps = [gap for run in runs for gap in run.gaps]
    starts = [run.prompts_done if case.steps else run.submitted for run in runs]
    seconds = sum(run.ended - start for run, start in zip(runs, starts, strict=True))
    timings = [
        timing
        for sample, start in zip(samples, starts, strict=True)
        for timing in sample.timings
        if timing.returned > start and not (case.steps and timing.prompt_tokens)
    ]
    stages = range(len(samples[0].timings[0].stages))
    busy = [sum(timing.stages[stage].busy for timing in timings) for stage in stages]
    read = pipeline.bytes_read if case.steps and all(busy) else None
    return Row(
        test=case.test,
        tokens=case.steps or case.prompt,
        sequences=case.sequences,
        depth=case.depth,
        micro_batches=case.micro_batches,
        stages=len(stages),
        micro_batch=pipeline.micro_batch,
        expert_cache=pipeline.expert_cache,
        tokens_per_second=median(speeds),
        samples=speeds,
        first_token_s=median(own[0] - run.submitted for run in runs for own in run.token_times),
        gap_p50_s=float(np.percentile(gaps, 50)) if gaps else None,
        gap_p99_s=float(np.percentile(gaps, 99)) if gaps else None,
        busy=[min(own / seconds, 1) for own in busy],
        pool_busy=sum(times.pool_busy for timing in timings for times in timing.stages) / seconds,
        gb_per_second=[sum(read(stage, timing) for timing in timings) / busy[stage] / 1e9 for stage in stages]
        if read
        else None,
        peak_gb_per_second=[peak and peak / 1e9 for peak in pipeline.peaks] if read else None,
    )


def speed(case: Case, run: Run) -> float:
    return run.decode_speed if case.steps else run.prefill_speed


def add_efficiency(rows: Sequence[Row]) -> None:
    """Sets the scaling efficiency of rows that differ only in their stages. 1 means that speed grew as the
    stages did, from the fewest.
    """
    base = min(rows, key=lambda row: row.stages)
    for row in rows if len(rows) > 1 else ():
        row.efficiency = (row.tokens_per_second / row.stages) / (base.tokens_per_second / base.stages)
