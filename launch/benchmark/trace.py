"""This writes a timeline in the Trace Event format, which https://ui.perfetto.dev opens."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from launch.benchmark.figures import MeasuredRun
from pipe.protocol.messages import BatchTiming, StageTimes

Event = dict[str, Any]
_MICROSECONDS = 1e6


class Trace:
    """A trace shows each test as a process, whose threads are the stages, the links and the disk."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._tests = 0

    def to_json(self) -> dict[str, Any]:
        return {"displayTimeUnit": "ms", "traceEvents": self._events}

    def add(
        self,
        title: str,
        sample: MeasuredRun,
        stage_names: Sequence[str],
        hosts: Sequence[int],
        busy: Sequence[tuple[str, float, float]] = (),
    ) -> None:
        """Adds one test. `busy` has further tracks, with the start and the end of each span."""
        self._tests += 1
        self._origin = sample.run.submitted
        self._lanes: dict[str, list[tuple[int, float]]] = {}  # per track: each lane's id, and when it is free
        self._describe("process_name", 0, title)
        offsets = _clock_offsets(sample.timings, hosts)
        for number, timing in enumerate(sample.timings):
            label = f"#{number}: {timing.prompt_tokens} prompt + {timing.decode_tokens} decode"
            left = timing.sent
            for stage, (name, times) in enumerate(zip(stage_names, timing.stages, strict=True)):
                arrived, started, ended = (moment + offsets[hosts[stage]] for moment in times[:3])
                self._span(f"into stage {stage}", f"#{number} transfer and wait", left, max(arrived, started))
                self._span(name, label, started, left := ended, _details(times))
            self._span("into the coordinator", f"#{number} transfer", left, timing.returned)
        for start, end, size in _bursts(sample.disk_reads):
            self._span("disk", "reads", start, end, {"bytes": size})
        for track, start, end in busy:
            self._span(track, "busy", start, end)

    def _span(self, track: str, name: str, start: float, end: float, details: Event | None = None) -> None:
        """Adds a span. Those of one lane must not overlap, so a track grows lanes as it needs them."""
        lanes = self._lanes.setdefault(track, [])
        place = next((place for place, (_, free) in enumerate(lanes) if free <= start), len(lanes))
        if place == len(lanes):
            lanes.append((sum(map(len, self._lanes.values())) + 1, end))
            self._describe("thread_name", lanes[place][0], track)
        lanes[place] = (lane := lanes[place][0], end)
        when = {"ts": (start - self._origin) * _MICROSECONDS, "dur": max(end - start, 0) * _MICROSECONDS}
        self._events.append(
            {"ph": "X", "name": name, "pid": self._tests, "tid": lane, "args": details or {}} | when
        )

    def _describe(self, kind: str, lane: int, name: str) -> None:
        self._events.append(
            {"ph": "M", "name": kind, "pid": self._tests, "tid": lane, "args": {"name": name}}
        )


def _details(times: StageTimes) -> Event:
    return {
        "busy_ms": 1e3 * times.busy,
        "pool_ms": 1e3 * times.pool_busy,
        "disk_wait_ms": 1e3 * times.stalled,
    }


def _clock_offsets(timings: Sequence[BatchTiming], hosts: Sequence[int]) -> dict[int, float]:
    """Returns each host's clock offset, chosen so that the quickest transfer to it takes no time."""
    offsets = {0: 0.0}
    for stage, host in enumerate(hosts):
        if host not in offsets:
            offsets[host] = max(
                (timing.stages[stage - 1].ended + offsets[hosts[stage - 1]] if stage else timing.sent)
                - timing.stages[stage].arrived
                for timing in timings
            )
    return offsets


def _bursts(readings: Sequence[tuple[float, int]]) -> Iterator[tuple[float, float, int]]:
    """Yields the intervals in which a count grew, each with its growth."""
    first = None
    for before, after in pairwise((*readings, *readings[-1:])):
        if after[1] > before[1]:
            first = first or before
        elif first:
            yield first[0], before[0], before[1] - first[1]
            first = None
