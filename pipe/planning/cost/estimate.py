"""This estimates a plan's speed for one sequence, and what holds it back."""

from collections import defaultdict

from pipe.planning.cost.time import RING_SECONDS
from pipe.planning.plan import Estimate, Hits, Plan

TYPICAL_CONTEXT = 1024


def estimate(plan: Plan, depth: int = TYPICAL_CONTEXT) -> Estimate:
    """Returns the plan's speeds, for a sequence that already has `depth` tokens.

    A decoded token uses the resources mostly in turn, while the chunks of a long prefill keep them all busy
    at once.
    """
    context, chunk = min(plan.context, depth), plan.capacity.micro_batch_tokens
    decode, prefill = _busy_seconds(plan, 1, context), _busy_seconds(plan, chunk, context)
    decode["the links"] = sum(link_seconds(plan, link, 1) for link in range(len(plan.links)))
    for link, speed in enumerate(plan.link_speeds[1:-1], 1):
        if speed:
            name = f"the link to {plan.hosts[plan.stages[link].host].name}"
            prefill[name] += chunk * plan.row_bytes / speed.bytes_per_second
    if any(plan.link_speeds):  # only so many chunks are under way at once
        on_links = sum(link_seconds(plan, link, chunk) for link in range(len(plan.links)))
        on_stages = sum(stage.cost.seconds(chunk, 1, context) for stage in plan.stages)
        prefill["the links"] = (on_links + on_stages) / plan.links[0].slots
    overlap = sum(stage.cost.times(1, 1, context).overlap for stage in plan.stages)
    # A stage that pages its own experts waits for each read.
    waiting = [stage.cost.seconds(chunk, 1, context) for stage in plan.stages if stage.pool is None]
    return Estimate(
        prefill_tokens_per_second=chunk / max(*prefill.values(), *waiting),
        decode_tokens_per_second=1 / (sum(decode.values()) - overlap),
        prefill_bottleneck=max(prefill, key=prefill.__getitem__),
        decode_bottleneck=max(decode, key=decode.__getitem__),
        depth=context,
        hits=_hits(plan) if plan.moe_layers else None,
    )


def link_seconds(plan: Plan, link: int, rows: int) -> float:
    """Returns the time of a micro-batch on a link. The first and the last carry no hidden states."""
    speed, size = plan.link_speeds[link], rows * plan.row_bytes if 0 < link < len(plan.stages) else 0
    return RING_SECONDS + (speed.seconds(size) if speed else 0)


def _hits(plan: Plan) -> Hits:
    in_vram = on_disk = total = 0.0
    for stage in plan.stages:
        # Unlike its bytes, an expert's multiply-adds do not depend on its layer's quantization.
        own, pooled, read = (work.per_token.multiply_adds for work in stage.cost.in_decode)
        in_vram += 0 if stage.device == "cpu" else own
        on_disk, total = on_disk + read, total + own + pooled
    return Hits(in_vram / total, (total - in_vram - on_disk) / total, on_disk / total)


def _busy_seconds(plan: Plan, rows: int, context: int) -> dict[str, float]:
    busy: dict[str, float] = defaultdict(float)
    for index, stage in enumerate(plan.stages):
        times, device = stage.cost.times(rows, 1, context), plan.device_name(stage.device, stage.host)
        if times.pcie and times.overlap:  # such chunks run one after another, so no other fills the gaps
            slower = "pcie" if times.pcie > times.device else "device"
            times = times._replace(**{slower: times.seconds})
        where = f" on {plan.hosts[stage.host].name}" if len(plan.hosts) > 1 else ""
        busy[plan.stage_name(index) if stage.device == "cpu" else device] += times.device
        busy[f"the expert pool{where}"] += times.pool
        busy[f"the disk{where}"] += times.disk
        busy[f"PCIe to {device}"] += times.pcie
    return busy
