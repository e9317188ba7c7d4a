"""This gives the memory and the work of any range of a model's layers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from pipe.backends.backend import Footprint
from pipe.backends.cuda.sizes import gpu_tensors, weight_bytes
from pipe.backends.registry import footprint
from pipe.errors import InputError
from pipe.experts.page_map import PageMap
from pipe.experts.profile import check_destination, load_profile
from pipe.formats.checkpoint import Checkpoint
from pipe.models.model import Model
from pipe.models.registry import load_model
from pipe.planning.cost.draft_model import Draft, open_draft
from pipe.planning.cost.hit_curve import ADAPTIVE, ARBITRARY, PROFILED, HitCurve
from pipe.planning.cost.mtp import Mtp, find_mtp
from pipe.planning.cost.time import Pooling, Speed
from pipe.planning.cost.work import NO_EXPERTS, ExpertWork, Work, Workload, beside_experts
from pipe.program.batch import Capacity
from pipe.program.ops import Experts
from pipe.program.program import Program
from pipe.program.rewrites import moe_layers, pool_program, stage_program
from pipe.settings import Settings
from pipe.units import flag_size

Outside = tuple[tuple[int, int], ...]  # the offloaded layers, each with how many experts its stage holds
Shape = tuple[range, Outside, bool, bool]  # the arguments of `Catalog.program`


class Catalog:
    """A catalog has the program, footprint and work of each layer range.

    A search asks for the same ones often, so they are cached.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.draft, self.mtp, self.warnings = _open_drafters(model, settings)
        self._kv_types = Capacity(1, 1, 1, key_type=settings.key_type, value_type=settings.value_type)
        self.recorded = cache(model.record)
        self.program, self.footprint = cache(self._program), cache(self._footprint)
        self.work, self.pages = cache(self._work), cache(self._pages)
        self.divide_experts, self._weights_in_vram = cache(self._divide_experts), cache(self._weigh)
        self._pool_programs = cache(lambda layers: pool_program(self.moe_layers[layer] for layer in layers))
        self.whole = self.recorded(range(model.layer_count))
        self.moe_layers = {op.layer: op for op in moe_layers(self.whole, range(model.layer_count))}
        self.expert_work = {layer: ExpertWork.of(op) for layer, op in self.moe_layers.items()}
        self.all_experts = sum(self.expert_work.values(), NO_EXPERTS)
        self.beside_experts = beside_experts(self.whole)
        self.hottest: dict[int, Sequence[int]] = {}  # experts by falling use, of the layers where it is known

    def resident(self, layer: int, count: int) -> tuple[int, ...]:
        """Returns the experts that start in so many of a layer's slots."""
        return tuple(sorted(self.hottest.get(layer, range(count))[:count]))

    def expert_count(self, layer: int) -> int:
        return self.moe_layers[layer].mlp.gate.weight.shape[0]

    def all_outside(self, layers: Iterable[int]) -> Outside:
        return tuple((layer, 0) for layer in layers if layer in self.moe_layers)

    def in_slots(self, outside: Outside) -> ExpertWork:
        """Returns the experts that a stage holds of the layers that it offloads."""
        return self.divide_experts(tuple(layer for layer, _ in outside), outside)[0]

    def hit_curve(self, layer: int, adaptive: bool) -> HitCurve:
        return ADAPTIVE if adaptive else PROFILED if layer in self.hottest else ARBITRARY

    def pooling(self, outside: Outside, pool: Speed, backend: str, adaptive: bool) -> Pooling:
        """Returns what a stage on this back end asks of the pool."""
        misses = (
            self.hit_curve(layer, adaptive).misses(kept / self.expert_count(layer)) for layer, kept in outside
        )
        return Pooling(
            speed=pool,
            layers=len(outside),
            backend=backend,
            pairs=max(self.moe_layers[layer].used for layer, _ in outside),
            slots=self.in_slots(outside),
            beside=sum((self.beside_experts[layer] for layer, _ in outside), Workload()),
            misses=sum(misses) / len(outside),
        )

    def pool_footprint(self, layers: Iterable[int], capacity: Capacity) -> Footprint:
        return footprint("cpu", self._pool_programs(tuple(layers)), replace(capacity, frames=1))

    def _divide_experts(self, layers: Sequence[int], outside: Outside) -> tuple[ExpertWork, ExpertWork]:
        """Returns the work of the experts that the stage holds, and of those that it offloads."""
        kept, own, others = dict(outside), NO_EXPERTS, NO_EXPERTS
        for layer in self.moe_layers.keys() & layers:
            work = self.expert_work[layer]
            if layer not in kept:
                own += work
            elif not kept[layer]:
                others += work
            else:
                own += work.part(kept[layer] / work.count)
                others += work.part(1 - kept[layer] / work.count)
        return own, others

    def _program(self, layers: range, outside: Outside, pooled: bool, rows_on_demand: bool) -> Program:
        if not (outside or rows_on_demand):
            return self.recorded(layers)
        resident = {layer: range(kept) for layer, kept in outside}
        return stage_program(self.recorded(layers), resident, pooled, rows_on_demand)

    def _footprint(self, backend: str, shape: Shape, capacity: Capacity, streams: bool) -> Footprint:
        layers, outside, pooled, rows_on_demand = shape
        # Laying out buffers is slow, and only the weights depend on how many slots a shared layer has.
        fullest = tuple((layer, kept and self.expert_count(layer) - 1) for layer, kept in outside)
        if backend == "cuda" and outside != fullest:
            others = self.footprint(backend, (layers, fullest, pooled, rows_on_demand), capacity, streams)
            return replace(others, weights=self._weights_in_vram(shape, streams))
        return footprint(backend, self.program(*shape), capacity, self._streamed(outside, streams))

    def _weigh(self, shape: Shape, streams: bool) -> int:
        return sum(map(weight_bytes, gpu_tensors(self.program(*shape), self._streamed(shape[1], streams))))

    def _streamed(self, outside: Outside, streams: bool) -> tuple[Experts, ...]:
        return tuple(self.moe_layers[layer] for layer, _ in outside) if streams else ()

    def _work(self, layers: range, with_mtp: bool = False) -> Work:
        program = self.recorded(layers)
        if with_mtp and self.mtp:
            program = replace(program, body=replace(program.body, ops=program.body.ops + self.mtp.filling))
        return Work.of(program, self._kv_types)

    def _pages(self, outside: Outside) -> PageMap:
        return PageMap([self.whole], {layer: range(kept) for layer, kept in outside})


def _open_drafters(model: Model, settings: Settings) -> tuple[Draft | None, Mtp | None, tuple[str, ...]]:
    """Returns any draft model, any MTP head, and warnings."""
    named = None if settings.draft is None else open_draft(settings.draft, model, settings.imagine)
    if not isinstance(named, Checkpoint):
        return named, *find_mtp(model, settings)
    if settings.mtp == "off":
        raise InputError("--draft names an MTP head, which --mtp off leaves unused")
    return None, Mtp(model, named, settings, settings.draft or ""), ()


def open_catalog(checkpoint: Checkpoint, settings: Settings) -> Catalog:
    """Returns a model's catalog. Refuses settings for the expert cache that no placement could satisfy."""
    checkpoint = checkpoint.overridden(settings.overrides)
    catalog = Catalog(load_model(checkpoint, settings.rope), settings)
    if not settings.asks_for_cache:
        return catalog
    if not catalog.moe_layers:
        raise InputError(
            f"{checkpoint.path} has no routed experts, so there is nothing to pool, page or profile"
        )
    pages = catalog.pages(catalog.all_outside(catalog.moe_layers))
    if settings.expert_cache is not None and settings.expert_cache < pages.smallest_bytes:
        raise InputError(
            f"--expert-cache is too small to hold an expert of each size. "
            f"The smallest that works is --expert-cache {flag_size(pages.smallest_bytes)}"
        )
    if settings.profile:
        catalog.hottest = {
            layer: sorted(range(len(uses)), key=uses.__getitem__, reverse=True)
            for layer, uses in load_profile(settings.profile, checkpoint, pages).items()
            if any(uses)
        }
    if settings.save_profile:
        check_destination(settings.save_profile, checkpoint, pages)
    return catalog
