"""What every worker does first: open the model that a plan names, and its expert cache."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pipe.errors import InputError, PipelineError
from pipe.experts.cache import CacheOwner, ExpertCache
from pipe.experts.page_map import PageMap
from pipe.experts.profile import load_profile, warm
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.io.direct import FileStamp, forget
from pipe.formats.locate import open_model
from pipe.models.model import Model
from pipe.models.registry import load_model
from pipe.planning.plan import Plan
from pipe.worker.locking import lock_memory

_READ_AHEAD_BYTES = 32 << 20  # how far past a header the system may have read


def open_planned(plan: Plan, checkpoint: Checkpoint | None = None, host: int = 0) -> Model:
    """The process that made the plan can save time by giving its checkpoint."""
    own = plan.hosts[host]
    if plan.mlock:
        lock_memory()
    checkpoint = checkpoint or open_model(Path(own.model))
    for stamp in own.reads.stamps:
        if FileStamp.of(path := Path(stamp.path)) != stamp:
            raise InputError(f"{path} has changed since it was opened; is it still being written?")
        if own.reads.tight:
            first = min(
                (each.offset for each in checkpoint.tensors.values() if each.path == path), default=stamp.size
            )
            forget(path, first + _READ_AHEAD_BYTES)
    return load_model(checkpoint.overridden(plan.overrides), plan.rope)


def page_map(model: Model, kept: Mapping[int, int] | None = None) -> PageMap:
    return PageMap([model.record(range(model.layer_count))], kept)


def start_cache(plan: Plan, model: Model, shared: bool = False, host: int = 0) -> CacheOwner:
    own = plan.hosts[host]
    assert own.cache
    with named_failures("the expert cache"):
        pages = page_map(model, plan.outside(host))
        owner = CacheOwner(pages, own.cache.slot_budget, own.reads, shared)
        if own.cache.filled:
            owner.cache.fill()
        elif own.cache.profile:
            warm(owner.cache, load_profile(Path(own.cache.profile), model.checkpoint, pages))
    return owner


def attach_cache(plan: Plan, model: Model, address: str, host: int = 0) -> ExpertCache | None:
    """For a process other than the owner's. None if the host has no cache."""
    if not (cache := plan.hosts[host].cache):
        return None
    with named_failures("the expert cache"):
        return ExpertCache.attach(page_map(model, plan.outside(host)), cache.slot_budget, address)


@contextmanager
def named_failures(worker: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        raise PipelineError(f"{worker} could not be loaded: {error}") from error
