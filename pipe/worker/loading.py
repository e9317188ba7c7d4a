"""Every worker first opens the model that a plan names and its expert cache, and obeys --mlock."""

import ctypes
import logging
import os
import re
import resource
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pipe.errors import InputError, PipelineError
from pipe.experts.cache import CacheOwner, ExpertCache
from pipe.experts.page_map import PageMap
from pipe.experts.profile import load_profile, warm
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.io.checksums import require_same_start
from pipe.formats.io.direct import forget
from pipe.formats.locate import open_model
from pipe.models.model import Model
from pipe.models.mtp import record_mtp
from pipe.models.registry import load_model
from pipe.planning.plan import Plan
from pipe.program.program import Program

_MCL_CURRENT, _MCL_FUTURE, _MCL_ONFAULT = 1, 2, 4
_CAP_IPC_LOCK = 14
_READ_AHEAD_BYTES = 32 << 20  # how far past a header the system may have read


def lock_memory() -> None:
    """Locks each page in RAM when it is first touched, which takes no more memory. Failing only warns."""
    # Under a finite limit the call might succeed, and make a later allocation fail.
    if not _may_lock_everything():
        reason = "the limit on locked memory forbids it; raise it with `ulimit -l unlimited`"
    elif ctypes.CDLL(None, use_errno=True).mlockall(_MCL_CURRENT | _MCL_FUTURE | _MCL_ONFAULT):
        reason = os.strerror(ctypes.get_errno())
    else:
        return
    logging.getLogger("pipe").warning("--mlock has no effect: %s", reason)


def _may_lock_everything() -> bool:
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        return True
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    return bool(capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1)


def open_planned(plan: Plan, checkpoint: Checkpoint | None = None, host: int = 0) -> Model:
    """Opens a plan's model. The process that made the plan can save time by giving its checkpoint."""
    own = plan.hosts[host]
    if plan.mlock:
        lock_memory()
    checkpoint = checkpoint or open_model(Path(own.model))
    for stamp in own.reads.stamps:
        path = Path(stamp.path)
        # Each read of a tensor checks itself. In a file that is repacked, none lies as it is read.
        first = min(
            (each.offset for each in checkpoint.tensors.values() if each.path == path), default=stamp.size
        )
        try:
            require_same_start(stamp, first, own.reads)
        except OSError as error:
            raise InputError(str(error)) from None
        if own.reads.tight:
            forget(path, first + _READ_AHEAD_BYTES)
    return load_model(checkpoint.overridden(plan.overrides), plan.rope)


def open_mtp(plan: Plan, model: Model) -> Program:
    """Returns the program of a plan's MTP head."""
    assert plan.mtp
    return record_mtp(
        model, open_model(plan.mtp.file) if plan.mtp.file else model.checkpoint, plan.mtp.vocabulary
    )


def page_map(model: Model, resident: Mapping[int, Collection[int]] | None = None) -> PageMap:
    return PageMap([model.record(range(model.layer_count))], resident)


def _planned_pages(plan: Plan, model: Model, host: int) -> PageMap:
    frozen = not any(stage.adaptive for stage in plan.stages if stage.host == host)
    return PageMap([model.record(range(model.layer_count))], plan.cached_layers(host), frozen)


def stages_to_check_first(plan: Plan) -> list[int]:
    """Returns the stages that need `check_stage` before their host's expert cache has taken the RAM."""
    return [
        index
        for index, stage in enumerate(plan.stages)
        if stage.backend == "cuda" and plan.cache_on(stage.host)
    ]


def start_cache(plan: Plan, model: Model, shared: bool = False, host: int = 0) -> CacheOwner:
    """Makes a host's expert cache, and fills or warms it as planned."""
    own = plan.cache_on(host)
    assert own
    with named_failures("the expert cache"):
        pages = _planned_pages(plan, model, host)
        owner = CacheOwner(pages, own.slot_budget, plan.hosts[host].reads, shared)
        if own.filled:
            owner.cache.fill()
        elif own.profile:
            warm(owner.cache, load_profile(Path(own.profile), model.checkpoint, pages))
    return owner


def attach_cache(plan: Plan, model: Model, address: str, host: int = 0) -> ExpertCache | None:
    """Maps a host's expert cache into a process other than its owner's. Returns None if it has none."""
    if not (cache := plan.cache_on(host)):
        return None
    with named_failures("the expert cache"):
        return ExpertCache.attach(_planned_pages(plan, model, host), cache.slot_budget, address)


@contextmanager
def named_failures(worker: str) -> Iterator[None]:
    """Turns a lack of memory or a failed read into an error that names the worker."""
    try:
        yield
    except (MemoryError, OSError) as error:
        raise PipelineError(f"{worker} could not be loaded: {error}") from error
