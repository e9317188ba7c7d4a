"""What each kind of actor loads."""

import os
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from actors.worker.runner import Progress, Role
from pipe.backends.cuda.device.discovery import Survey
from pipe.experts.cache import ExpertCache
from pipe.formats.fingerprint import sampled_digest
from pipe.formats.locate import open_model
from pipe.planning.hardware.host import probe_host
from pipe.planning.plan import Plan
from pipe.transport.network import Network
from pipe.worker.expert_pool import ExpertPool
from pipe.worker.interleaver import Flights
from pipe.worker.links import LinkedPool, LinkedStage
from pipe.worker.loading import attach_cache, open_planned, start_cache
from pipe.worker.stage import Stage, check_stage


def check_kernels(plan: Plan, index: int) -> Role:
    check_stage(plan, index, open_planned(plan, host=plan.stages[index].host))
    return Role(True)


def load_stage(plan: Plan, index: int, network: Network, cache_address: str) -> Role:
    host = plan.stages[index].host
    model = open_planned(plan, host=host)
    cache = attach_cache(plan, model, cache_address, host)
    linked = LinkedStage(plan, index, Stage(plan, index, model, cache), network)

    def serve(*addresses: Any) -> None:
        with closing(linked.stage):
            linked.serve(*addresses)

    return Role(linked.address, serve, lambda: _progress(linked.stage.flights, cache))


def load_pool(plan: Plan, host: int, cache_address: str) -> Role:
    model = open_planned(plan, host=host)
    cache = attach_cache(plan, model, cache_address, host)
    assert cache
    linked = LinkedPool(plan, host, ExpertPool(plan, host, model, cache))
    return Role(linked.addresses, linked.serve, lambda: _progress(linked.pool, cache))


def load_cache(plan: Plan, host: int) -> Role:
    """Its readers are threads of their own, and it ends by being killed."""
    owner = start_cache(plan, open_planned(plan, host=host), shared=True, host=host)
    return Role(
        owner.address, threading.Event().wait, lambda: Progress(0, False, owner.cache.stats().bytes_read)
    )


def scout(model: str, cards: Sequence[int], compare: bool) -> Role:
    """Opens only those of the node's cards, since other jobs may be using the rest."""
    checkpoint, visible = open_model(model), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index] if visible else str(index) for index in cards]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    host = probe_host(checkpoint.shards, range(len(cards)))
    found = host.survey
    numbered = Survey(
        [replace(card, index=cards[card.index]) for card in found.cards],
        {cards[index]: why for index, why in found.obstacles.items()},
        found.absence if cards and not (found.cards or found.obstacles) else "Ray has no such card free",
    )
    return Role((replace(host, survey=numbered), sampled_digest(checkpoint) if compare else ""))


def _progress(worker: Flights | ExpertPool | None, cache: ExpertCache | None) -> Progress | None:
    if worker is None:
        return None
    return Progress(worker.turns, worker.computing, cache.stats().bytes_read if cache else 0)
