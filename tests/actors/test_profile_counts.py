"""`--save-profile` through recoveries whose plans differ. The caches are real, and the workers simulated."""

import json
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from actors.caller import recovery
from actors.caller.replanning import Replanner
from actors.protocol import WorkerFailure
from launch.output.paging_report import reporting
from pipe.experts.cache import CacheOwner
from pipe.formats.io.direct import ReadPolicy
from pipe.models.registry import load_model
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.transport.network import Network
from pipe.transport.ring import RingListener, RingSender
from pipe.worker.loading import page_map


@pytest.mark.parametrize("cached", ["a-ba-", "-ab-a"])
def test_counts_add_up_over_plans_with_other_layers_or_no_cache(moe, tmp_path, monkeypatch, cached):
    """In each epoch, this host has a cache of layer a, of layer b, or none, and one token uses expert 1."""
    plan = make_plan(moe, Settings(devices="cpu", threads=1, context=256, save_profile=tmp_path / "p.json"))
    model, coming, owners, caches = load_model(moe), iter(cached), ExitStack(), []
    layers = dict(zip("ab", page_map(model).layers, strict=False))

    def epoch(*_):
        cache, listener = None, RingListener()
        if (layer := layers.get(next(coming))) is not None:
            pages = page_map(model, {layer: ()})
            cache = owners.enter_context(closing(CacheOwner(pages, pages.whole_bytes, ReadPolicy()))).cache
            list(cache.copies(layer, [int(each == 1) for each in range(pages.layers[layer].experts)], 1))
            caches.append(cache)
        sender = RingSender(listener.address, plan.links[0])
        return SimpleNamespace(
            plan=plan, first_stage=sender, last_stage=listener.accept(), experts=cache, free_expert_cache=list
        )

    monkeypatch.setattr(recovery, "LinkedWorkers", epoch)

    def watch(seconds):
        raise WorkerFailure("stage 0 died")

    supervision = SimpleNamespace(watch=watch, dismiss=lambda cause: cause)
    replanner = Replanner(supervision, plan)
    reaper = recovery.Recovery(supervision, replanner, Network(), epoch(), print)
    with owners, reporting(reaper.coordinator):
        reaper.run()  # until it gives up, after five epochs
    uses = json.loads((tmp_path / "p.json").read_text())["uses"]
    assert [uses[str(layers[name])][:3] for name in "ab"] == [[0, 2, 0], [0, 1, 0]]
    assert [cache.stats_of_run().misses for cache in caches] == [3, 3, 3]
