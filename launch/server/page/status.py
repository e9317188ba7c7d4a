"""This serves /status, which the page polls. Counters only grow; the page turns them into rates."""

from typing import Any

from launch.output.paging_report import shows_vram
from launch.output.plan_text import memories
from pipe.engine.coordinator import Coordinator
from pipe.experts.cache import ExpertCache
from pipe.planning.plan import Plan


def status(model_name: str, coordinator: Coordinator, *, shared: bool = False) -> dict[str, Any]:
    """Returns the plan and the counters.

    A server that is `shared` among keys has no heat map: the experts that tokens take give them away.
    """
    plan, stats = coordinator.plan, coordinator.stats()
    busy = {f"stage {index}": seconds for index, seconds in enumerate(stats.busy_seconds)}
    if pools := plan.workers - len(plan.stages):
        busy["pool"] = stats.pool_busy_seconds / pools
    return {
        "model": model_name,
        "problem": coordinator.outage and f"rebuilding: {coordinator.outage}",
        "plan": _placement(plan),
        "working_seconds": stats.working_seconds,
        "prefill_seconds": stats.prefill_seconds,
        "decode_seconds": stats.decode_seconds,
        "running": stats.running,
        "waiting": stats.waiting,
        "prompt_tokens": stats.prompt_tokens,
        "generated_tokens": stats.generated_tokens,
        "busy_seconds": busy,
        "experts": coordinator.experts and _expert_stats(plan, coordinator.experts, shared),
    }


def _placement(plan: Plan) -> dict[str, Any]:
    return {
        "stages": [
            {"device": plan.device_name(stage.device, stage.host), "layers": stage.layers}
            for stage in plan.stages
        ],
        "context": plan.context,
        "homes": plan.experts,
        "memory": [{"device": name, "parts": parts, "limit": limit} for name, parts, limit in memories(plan)],
    }


def _expert_stats(plan: Plan, cache: ExpertCache, shared: bool) -> dict[str, Any]:
    stats, uses, resident = cache.stats_of_run(), cache.uses(), {} if shared else cache.resident()
    held = [] if shared else list(cache.in_vram().values())
    vram = {"hits": stats.vram_hits, "copies": stats.vram_copies, "resident": held}
    return {
        "hits": stats.hits,
        "misses": stats.misses,
        "layers": list(resident),
        "uses": [uses[layer] for layer in resident],
        "resident": list(resident.values()),
        "vram": vram if shows_vram(plan, cache) else None,
    }
