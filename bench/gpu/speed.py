"""The part `speed` measures files of random weights through the whole engine. Speeds are in tokens/s."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from statistics import median

import psutil

from bench.gpu.agreement import RANDOM_TOLERANCE, compare_with_cpu, greedy
from bench.gpu.setup import DENSE, DEPTH, GIB, MOE, SHORT_MOE, GpuSetup
from bench.gpu.steps import Figures, Outcomes, Step, StepFailed, rounded
from bench.support import llama_cpp
from bench.support.models.shaped import MODELS
from launch.benchmark.sweep import doubling_to
from launch.benchmark.throughput import decode_speed, prefill_speed, timed_run
from launch.frontend.planning import plan_model
from launch.frontend.startup import run_plan
from pipe.backends.cuda.device.discovery import open_driver
from pipe.engine.coordinator import Coordinator
from pipe.settings import Settings

_PROMPTS, _SEQUENCES = (128, 512, 2048), (8, 16, 32, 40)
_FIXED_BYTES = 5 * GIB // 4  # of a stage's VRAM, that do not shrink with its layers
_ROUNDS = 3


def steps(setup: GpuSetup, outcomes: Outcomes) -> Iterator[Step]:
    # The page cache keeps each file for the next step.
    alone = Settings(
        devices=setup.gpu,
        context=setup.size(DEPTH + 256, 256),
        parallel=max(_SEQUENCES),
        speculation="off",
        direct_io=False,
    )
    halves = replace(alone, devices=",".join(setup.two_stages))
    pooled, pooled_halves = _in_less_vram(setup, alone, 10 * GIB), _in_less_vram(setup, halves, 6 * GIB)
    for name in (DENSE, MOE):
        yield Step(f"write {name}", 150, partial(write, setup, name), (name,))
        yield Step(name, 150, partial(measure, setup, name, alone), (name,))
    yield Step(f"{MOE} with the pool", 150, partial(measure, setup, MOE, pooled), (MOE,))
    yield Step(f"{MOE} in two stages with the pool", 150, partial(measure, setup, MOE, pooled_halves), (MOE,))
    for name, settings in ((DENSE, alone), (MOE, pooled)):
        yield Step(f"{name} against the cpu", 120, partial(compare, setup, name, settings), (name,))
    yield Step("cpu threads", 120, partial(cpu_threads, setup), (SHORT_MOE,))
    for name in (DENSE, MOE) if len(setup.gpus) > 1 else ():
        one = outcomes.get(name, {})
        yield Step(f"{name} on two gpus", 150, partial(scale, setup, name, halves, one), (name,), extra=True)
    if setup.llama_cpp:
        peers = [(name, name, alone) for name in (DENSE, MOE)] + [(f"{MOE} with the pool", MOE, pooled)]
        peers += [(f"{name} on two gpus", name, halves) for name in (DENSE, MOE) if len(setup.gpus) > 1]
        for title, name, settings in peers:
            yield Step(f"llama.cpp: {title}", 240, partial(peer, setup, name, settings), (name,), extra=True)


def _in_less_vram(setup: GpuSetup, settings: Settings, size: int) -> Settings:
    """Caps each stage's VRAM: at `size` for the whole MoE shape, and lower for one that has lost layers."""
    if setup.emulated:
        return replace(settings, experts="pool")
    share, stages = setup.shape(MOE).layers / MODELS[MOE].layers, settings.devices.split(",")
    cap = int(_FIXED_BYTES + share * (size - _FIXED_BYTES))
    return replace(settings, devices=",".join(f"{stage}={cap >> 20}MiB" for stage in stages))


def write(setup: GpuSetup, name: str) -> Figures:
    yield {"layers": setup.shape(name).layers, "gb": rounded(setup.file(name).stat().st_size / 1e9)}


def measure(setup: GpuSetup, name: str, settings: Settings) -> Figures:
    checkpoint, plan = plan_model(setup.file(name), settings)
    plan.require_fit()
    assert plan.estimate
    yield {
        "devices": settings.devices,
        "layers": setup.shape(name).layers,
        "experts": {home: plan.experts.count(home) for home in set(plan.experts) if home},
        "micro_batch": plan.capacity.micro_batch_tokens,
        "stream_from": [min(stage.streamed.values(), default=None) for stage in plan.stages],
        "planned_vram_mib": [stage.bytes >> 20 for stage in plan.stages],
        "planned_ram_mib": plan.bytes_on("cpu") >> 20,
        "estimated_prefill": rounded(plan.estimate.prefill_tokens_per_second),
        "estimated_decode": rounded(plan.estimate.decode_tokens_per_second),
    }
    # Under Ray this process has no context, and making one would take the stages' VRAM.
    with closing(open_driver(setup.gpus[0].uuid)) if plan.runtime == "local" else nullcontext() as gpu:

        def memory(when: str) -> dict[str, int | None]:
            own = psutil.Process()
            ram = sum(each.memory_full_info().pss for each in (own, *own.children(recursive=True)))
            free = gpu.free_bytes() >> 20 if gpu else None
            return {f"pss_mib_{when}": ram >> 20, f"free_vram_mib_{when}": free}

        yield memory("before")
        began = time.monotonic()
        with run_plan(plan, checkpoint) as coordinator:
            yield {"load_seconds": rounded(time.monotonic() - began), **memory("loaded")}
            yield from _speeds(setup, coordinator)
            yield memory("used")
            if coordinator.stats().breaks:
                raise StepFailed("a worker died, and the pipeline was restarted")


def _speeds(setup: GpuSetup, coordinator: Coordinator) -> Figures:
    yield {"decode": _median(setup, partial(decode_speed, coordinator, setup.size(64, 1)))}
    for tokens in setup.size(_PROMPTS, (34,)):
        yield {f"prefill_{tokens}": _median(setup, partial(prefill_speed, coordinator, tokens))}
    for count in setup.size(_SEQUENCES, (2,)):
        if count <= coordinator.plan.parallel:
            speed = partial(decode_speed, coordinator, setup.size(8, 1), count)
            yield {f"decode_{count}_sequences": _median(setup, speed)}
    depth = setup.size(DEPTH, 8)
    deep = timed_run(coordinator, depth, setup.size(32, 1))
    yield {f"prefill_{depth}": rounded(deep.prefill_speed), f"decode_at_{depth}": rounded(deep.decode_speed)}


def _median(setup: GpuSetup, speed: Callable[..., float]) -> float:
    """Returns the median speed without the first round, which captures graphs."""
    rounds = [speed(seed=seed) for seed in range(setup.size(1 + _ROUNDS, 1))]
    return rounded(median(rounds[-_ROUNDS:]))


def scale(setup: GpuSetup, name: str, settings: Settings, one_gpu: dict[str, object]) -> Figures:
    ratios = {}
    for figures in measure(setup, name, settings):
        for key, speed in figures.items():
            if key.startswith(("decode", "prefill")) and isinstance(alone := one_gpu.get(key), float):
                ratios[key] = rounded(speed / alone)
        yield figures | {"over_one_gpu": ratios}


def compare(setup: GpuSetup, name: str, settings: Settings) -> Figures:
    """Compares answers with the CPU's. The prompts take the tensor cores, a padded graph and one row."""
    checkpoint, plan = plan_model(setup.file(name), settings)
    prompts = [
        random.Random(count).choices(range(plan.vocab_size), k=count) for count in (setup.size(600, 34), 5)
    ]
    with run_plan(plan, checkpoint) as coordinator:
        answers = [greedy(coordinator, prompt, setup.size(3, 1)) for prompt in prompts]
    yield from compare_with_cpu(setup.file(name), answers, RANDOM_TOLERANCE)


def cpu_threads(setup: GpuSetup) -> Figures:
    decode, prefill, tokens = {}, {}, setup.size(256, 34)
    for threads in doubling_to(setup.cores):
        settings = Settings(
            devices="cpu", threads=threads, context=2 * tokens, speculation="off", direct_io=False
        )
        checkpoint, plan = plan_model(setup.file(SHORT_MOE), settings)
        with run_plan(plan, checkpoint) as coordinator:
            decode[threads] = _median(setup, partial(decode_speed, coordinator, setup.size(8, 1)))
            prefill[threads] = _median(setup, partial(prefill_speed, coordinator, tokens))
        yield {
            "shape": MOE,
            "layers": setup.shape(SHORT_MOE).layers,
            "instruction_set": plan.home.instruction_set,
            "decode": decode,
            f"prefill_{tokens}": prefill,
        }


def peer(setup: GpuSetup, name: str, settings: Settings) -> Figures:
    """Times llama.cpp with pipe's micro-batch, and as many MoE layers on the CPU as pipe's plan has."""
    assert setup.llama_cpp
    _, plan = plan_model(setup.file(name), settings)
    gpus = ",".join(dict.fromkeys(stage.gpu_uuid for stage in plan.stages))
    pooled = sum(home not in ("stage", None) for home in plan.experts)
    flags = f"-ngl 999 -fa on -t {setup.cores} -ub {plan.capacity.micro_batch_tokens} -ncmoe {pooled}"
    prompts, depth = ",".join(map(str, setup.size(_PROMPTS, (34,)))), setup.size(DEPTH, 8)
    yield {"flags": flags}
    for tests in (f"-p {prompts} -n 64 -r {_ROUNDS}", f"-p {depth} -n 0 -r 1", f"-p 0 -n 32 -d {depth} -r 1"):
        rows = llama_cpp.bench_rows(setup.llama_cpp, setup.file(name), f"{flags} {tests}", gpus)
        for row in rows:
            decode = f"decode_at_{depth}" if row["n_depth"] else "decode"
            yield {f"prefill_{row['n_prompt']}" if row["n_prompt"] else decode: rounded(row["avg_ts"])}
        yield {"build": rows[0]["build_commit"], "backends": rows[0]["backends"]}
        if not (rows[0]["gpu_info"] or setup.emulated):
            raise StepFailed("this llama-bench found no GPU, so it measured the CPU. Build it with CUDA")
