"""Turns a model and settings into a plan. Reads no weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pipe.backends.registry import footprint
from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.models.model import Model
from pipe.models.registry import load_model
from pipe.planning.devices import Device, free_gpu_bytes, parse_devices
from pipe.planning.host import Host, probe_host
from pipe.planning.links import size_links
from pipe.planning.plan import Plan, StagePlan
from pipe.planning.settings import MAX_CONTEXT, Settings
from pipe.planning.sizes import format_size
from pipe.planning.split import layer_costs, split_layers
from pipe.program import ops
from pipe.program.batch import Capacity, blocks_for
from pipe.program.program import Program
from pipe.transport.ring import ring_bytes

DEFAULT_CONTEXT = 8192
DEFAULT_PARALLEL = 16
HEAD_ROWS = 16
# Larger chunks run a little faster, but a pipeline fills only once a prompt is several chunks long.
SINGLE_STAGE_CHUNK, PIPELINE_CHUNK = 512, 128
SMALLEST_SUGGESTED_CONTEXT = 256

# Rough resident sizes, with room to spare.
_MIB = 1 << 20
_COORDINATOR_BYTES, _RAY_BYTES, _ACTOR_BYTES, _TORCH_BYTES = 150 * _MIB, 500 * _MIB, 80 * _MIB, 200 * _MIB


def make_plan(checkpoint: Checkpoint, settings: Settings, host: Host | None = None) -> Plan:
    """A plan that does not fit is returned too, with its `shortfall`. All else that is wrong raises."""
    model = load_model(checkpoint, settings.rope)
    devices = parse_devices(settings.devices)
    if len(devices) > model.layer_count:
        raise InputError(
            f"--devices names {len(devices)} stages, but the model has only {model.layer_count} layers, "
            "and each stage needs at least one"
        )
    placement = _Placement(model, settings, devices, host or probe_host())
    if settings.context is None:
        context = min(model.trained_context, DEFAULT_CONTEXT)
    else:
        context = settings.context or min(model.trained_context, MAX_CONTEXT)
    plan = placement.plan(context)
    plan = replace(plan, warnings=tuple(_warnings(plan, model, placement.host)))
    if shortfalls := list(_shortfalls(plan, placement.free)):
        cause = f"the model does not fit: {'; '.join(shortfalls)}. {placement.advice(context)}"
        return replace(plan, shortfall=cause)
    return plan


class _Placement:
    """The layers on their devices: all of a plan that does not depend on the context."""

    def __init__(self, model: Model, settings: Settings, devices: list[Device], host: Host) -> None:
        self.model, self.settings, self.devices, self.host = model, settings, devices, host
        gpus = sorted({device.name for device in devices} - {"cpu"})
        self.free = {"cpu": host.free_bytes} | {name: free_gpu_bytes(name) for name in gpus}
        self.threads = _divide_cores(devices, host.cores, settings.threads)
        self.layers = split_layers(layer_costs(model), [1] * len(devices) if gpus else self.threads)
        self.programs = [model.record(layers) for layers in self.layers]

    def plan(self, context: int) -> Plan:
        model, settings, count = self.model, self.settings, len(self.devices)
        parallel = settings.parallel or DEFAULT_PARALLEL
        capacity = Capacity(
            tokens=min(
                settings.micro_batch or (SINGLE_STAGE_CHUNK if count == 1 else PIPELINE_CHUNK), context
            ),
            head_rows=min(parallel, HEAD_ROWS),
            kv_blocks=blocks_for(context) + parallel - 1,  # each sequence may end in a part-filled block
            sequences=parallel,
        )
        stages = tuple(self._stage(index, capacity) for index in range(count))
        links = size_links(count, model.stream_widths, capacity, parallel)
        runtime = settings.runtime if settings.runtime != "auto" else "local" if count == 1 else "ray"
        return Plan(
            model=str(model.checkpoint.path.absolute()),
            architecture=model.checkpoint.architecture,
            vocab_size=model.vocab_size,
            rope=settings.rope,
            runtime=runtime,
            instruction_set=self.host.instruction_set,
            context=context,
            parallel=parallel,
            capacity=capacity,
            state_groups=tuple(
                sorted({group for program in self.programs for group in program.state_groups})
            ),
            stages=stages,
            links=links,
            experts=_expert_homes(self.programs, model.layer_count),
            host_bytes=sum(map(ring_bytes, links)) + _process_bytes(runtime, stages),
        )

    def advice(self, context: int) -> str:
        while context > SMALLEST_SUGGESTED_CONTEXT:
            context = 1 << ((context - 1).bit_length() - 1)  # the next lower power of two
            if not any(_shortfalls(self.plan(context), self.free)):
                return f"It fits with -c {context}."
        return "No smaller -c is enough: free some memory, or use a smaller quantization of the model."

    def _stage(self, index: int, capacity: Capacity) -> StagePlan:
        device, layers = self.devices[index], self.layers[index]
        backend = "cpu" if device.name == "cpu" and self.settings.backend == "auto" else "torch"
        free = self.free[device.name]
        return StagePlan(
            device=device.name,
            backend=backend,
            layers=(layers[0], layers[-1]),
            threads=self.threads[index],
            memory=footprint(backend, self.programs[index], capacity),
            limit_bytes=free if device.cap_bytes is None else min(device.cap_bytes, free),
        )


def _divide_cores(devices: list[Device], cores: int, threads: int | None) -> list[int]:
    on_cpu = [index for index, device in enumerate(devices) if device.name == "cpu"]
    shares = {index: threads or max((cores + rank) // len(on_cpu), 1) for rank, index in enumerate(on_cpu)}
    return [shares.get(index, 1) for index in range(len(devices))]


def _expert_homes(programs: list[Program], layer_count: int) -> tuple[str | None, ...]:
    routed = {op.layer for program in programs for op in program.body.ops if isinstance(op, ops.Experts)}
    return tuple("stage" if layer in routed else None for layer in range(layer_count))


def _process_bytes(runtime: str, stages: tuple[StagePlan, ...]) -> int:
    on_torch = sum(stage.backend == "torch" for stage in stages)
    if runtime == "local":
        return _COORDINATOR_BYTES + _TORCH_BYTES * bool(on_torch)
    return _COORDINATOR_BYTES + _RAY_BYTES + _ACTOR_BYTES * len(stages) + _TORCH_BYTES * on_torch


def _shortfalls(plan: Plan, free: Mapping[str, int]) -> Iterator[str]:
    def short(who: str, needed: int, limit: int) -> str:
        needs, has, lacks = map(format_size, (needed, limit, needed - limit))
        return f"{who} needs {needs} and has {has}, {lacks} short"

    for index, stage in enumerate(plan.stages):
        if stage.bytes > stage.limit_bytes and stage.limit_bytes < free[stage.device]:
            yield short(plan.stage_name(index), stage.bytes, stage.limit_bytes)
    for device, limit in free.items():
        needed = sum(stage.bytes for stage in plan.stages if stage.device == device)
        needed += plan.host_bytes if device == "cpu" else 0
        if needed > limit:
            yield short("the host" if device == "cpu" else device, needed, limit)


def _warnings(plan: Plan, model: Model, host: Host) -> Iterator[str]:
    threads = [stage.threads for stage in plan.stages if stage.device == "cpu"]
    backends = {stage.backend for stage in plan.stages}
    if plan.context > model.trained_context:
        yield f"-c {plan.context} is past the trained length of {model.trained_context}; text may degrade"
    if len(threads) > 1 and max(threads) < host.cores:
        yield (
            f"{len(threads)} stages share this machine's {host.cores} cores, so a single stream is slower "
            "than with --devices cpu; long prompts and concurrent requests keep all stages busy"
        )
    if sum(threads) > host.cores:
        yield f"{sum(threads)} threads share {host.cores} physical core(s), which is slower than one on each"
    if len(threads) < len(plan.stages):
        yield "CUDA stages run on the torch back end, which has never been tested on a GPU"
    if "torch" in backends:
        yield "the torch back end is the readable reference, and many times slower than the kernels"
    if "cpu" in backends and host.instruction_set == "portable":
        yield "the portable kernels are in use, which are several times slower than those for AVX2"
