"""Once a plan stands, each of its hosts fetches those shards of a hub model that its stages read.

This runs in the caller's process.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from threading import Thread

from actors.protocol import Fetched, FetchRequest, Supervision, differing_copy
from actors.worker.node_survey import fetch
from pipe.formats.io.direct import FileStamp
from pipe.formats.locate import open_model
from pipe.formats.sources import HUB_SCHEME
from pipe.models.model import Model
from pipe.models.registry import load_model
from pipe.planning.plan import HostPlan, Plan
from pipe.worker.loading import open_mtp

Stamps = Mapping[str, tuple[FileStamp, ...]]  # by the node's name


def is_on_hub(model: str) -> bool:
    return model.startswith(HUB_SCHEME)


def with_shards(
    supervision: Supervision, plan: Plan, stamps: Stamps, wait: Callable[[], None] | None
) -> Plan:
    """Returns the plan with each host's own files. Those that it had before keep their `stamps`.

    `wait` is called again and again while only this host is downloading.
    """
    if not is_on_hub(plan.model_name):
        return plan
    model = load_model(open_model(Path(plan.home.model)).overridden(plan.overrides), plan.rope)
    own, *others = (
        FetchRequest(plan.model_name, _shards_read(plan, model, number), stamps.get(host.name, ()))
        for number, host in enumerate(plan.hosts)
    )
    # This process has the token of --hf-token. As a daemon, the download does not hold up Ctrl-C.
    here: Future[Fetched] = Future()
    Thread(target=_fetch_into, args=(own, here), name="pipe-download", daemon=True).start()
    elsewhere = supervision.fetch(plan, others) if others else []
    while wait and not here.done():
        wait()
    copies = [here.result(), *elsewhere]
    for host, copy in zip(plan.hosts, copies, strict=True):
        if copy.files.digest != copies[0].files.digest:
            raise differing_copy(str(host), plan.model_name, str(plan.home))
    return replace(plan, hosts=tuple(map(_with_copy, plan.hosts, copies)))


def _fetch_into(request: FetchRequest, outcome: Future[Fetched]) -> None:
    try:
        outcome.set_result(fetch(request))
    except Exception as error:
        outcome.set_exception(error)


def _shards_read(plan: Plan, model: Model, host: int) -> list[int]:
    checkpoint, own = model.checkpoint, [stage.layers for stage in plan.stages if stage.host == host]
    programs = [model.record(range(first, last + 1)) for first, last in own]
    if plan.mtp and plan.stages[-1].host == host:
        programs.append(open_mtp(plan, model))
    tensors = [tensor for program in programs for tensor in program.tensors_and_tables]
    if plan.settings.profile:  # it knows its model by routers
        tensors += [each for name, each in checkpoint.tensors.items() if name.endswith("gate_inp.weight")]
    paths = {path for tensor in tensors for path in tensor.paths}
    return [number for number, path in enumerate(checkpoint.shards) if path in paths]


def _with_copy(host: HostPlan, copy: Fetched) -> HostPlan:
    direct = host.reads.direct and not copy.files.direct_refusal
    return replace(host, model=copy.path, reads=replace(host.reads, direct=direct, stamps=copy.files.stamps))
