"""This serves /metrics, in Prometheus's format."""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from starlette.responses import Response

from launch.frontend.generation import Generation
from launch.output.paging_report import shows_vram
from pipe.engine.coordinator import Coordinator

_FIRST_TOKEN_BOUNDS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
# The fields of the coordinator's Stats.
_GAUGES = {
    "running": ("requests_running", "Answers that hold state"),
    "waiting": ("requests_waiting", "Answers that wait for their turn"),
    "kv_blocks": ("kv_blocks", "KV blocks in all"),
    "free_blocks": ("kv_blocks_free", "KV blocks that hold nothing"),
    "cached_blocks": ("kv_blocks_cached", "KV blocks kept for reuse"),
    "held_blocks": ("blocks_held", "Blocks of any state that answers hold"),
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens computed, replays included",
    "cached_tokens": "Prompt tokens reused",
    "restored_tokens": "Prompt tokens brought back from RAM or disk",
    "generated_tokens": "Tokens generated",
    "drafted_tokens": "Drafts sent to be checked",
    "accepted_tokens": "Drafts that were right",
    "micro_batches": "Micro-batches sent",
    "preemptions": "Answers that gave up their state for lack of KV",
    "breaks": "Times that the pipeline broke",
    "pool_busy_seconds": "Time that the expert pool has worked",
}


class ServerStats:
    """These count what only the server knows: statuses, finish reasons and times to the first token."""

    def __init__(self) -> None:
        self.statuses: Counter[int] = Counter()
        self.endings: Counter[str] = Counter()
        self.first_tokens = [0] * (len(_FIRST_TOKEN_BOUNDS) + 1)
        self.first_token_seconds = 0.0

    def record(self, generation: Generation) -> None:
        reason = generation.finish_reason or "error"
        self.endings["stop" if reason == "tool_calls" else reason] += 1
        if generation.tokens:
            seconds = generation.tokens[0].time - generation.submitted
            self.first_tokens[bisect.bisect_left(_FIRST_TOKEN_BOUNDS, seconds)] += 1
            self.first_token_seconds += seconds


def metrics_response(stats: ServerStats, coordinator: Coordinator | None) -> Response:
    families = [*_server_families(stats), *_engine_families(coordinator), *PROCESS_COLLECTOR.collect()]
    text = generate_latest(SimpleNamespace(collect=lambda: families))
    return Response(text, headers={"Content-Type": CONTENT_TYPE_LATEST})


def _server_families(stats: ServerStats) -> Iterator[Metric]:
    yield _counters("http_responses", "Responses", "status", stats.statuses)
    yield _counters("answers", "Answers that have ended", "ending", stats.endings)
    buckets = list(zip([*map(str, _FIRST_TOKEN_BOUNDS), "+Inf"], accumulate(stats.first_tokens), strict=True))
    meaning = "From submitting an answer to its first token"
    yield HistogramMetricFamily("pipe_first_token_seconds", meaning, buckets, stats.first_token_seconds)


def _engine_families(coordinator: Coordinator | None) -> Iterator[Metric]:
    ready = bool(coordinator and not coordinator.failure and not coordinator.outage)
    yield GaugeMetricFamily("pipe_ready", "Whether the pipeline runs", int(ready))
    if coordinator is None:
        return
    stats = coordinator.stats()
    for field, (name, meaning) in _GAUGES.items():
        yield GaugeMetricFamily(f"pipe_{name}", meaning, getattr(stats, field))
    for field, meaning in _COUNTERS.items():
        yield CounterMetricFamily(f"pipe_{field}", meaning, getattr(stats, field))
    yield _counters(
        "stage_busy_seconds", "Time that a stage has worked", "stage", dict(enumerate(stats.busy_seconds))
    )
    if coordinator.experts:
        experts = coordinator.experts.stats_of_run()
        lookups = {"hit": experts.hits, "miss": experts.misses}
        yield _counters("expert_lookups", "Experts found in RAM, or read from disk", "result", lookups)
        yield CounterMetricFamily("pipe_expert_read_bytes", "Bytes of experts read", experts.bytes_read)
        if shows_vram(coordinator.plan, coordinator.experts):
            yield CounterMetricFamily("pipe_expert_vram_hits", "Experts found in VRAM", experts.vram_hits)
            yield CounterMetricFamily(
                "pipe_expert_vram_copies", "Experts copied into VRAM", experts.vram_copies
            )


def _counters(name: str, meaning: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = CounterMetricFamily(f"pipe_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family
