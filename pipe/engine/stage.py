"""One stage of the pipeline: a range of layers on one device, between two links."""

import time
from contextlib import ExitStack, closing, suppress

from pipe.backends.backend import Rows, Storage
from pipe.backends.registry import open_backend
from pipe.engine.loading import named_failures
from pipe.engine.sampling import Pick, Score, pick
from pipe.experts.cache import ExpertCache
from pipe.models.model import Model
from pipe.planning.plan import Plan
from pipe.program.batch import Chunk
from pipe.program.paging import with_paging
from pipe.progress import progress
from pipe.transport.link import Header, LinkClosed, Receiver, Sender
from pipe.transport.ring import RingListener, RingSender

_MAX_REPORT_CHARACTERS = 900


class Stage:
    """Making one loads its layers and takes all of its memory. Upstream connects to `address`."""

    def __init__(self, plan: Plan, index: int, model: Model, cache: ExpertCache | None) -> None:
        self._plan, self._index = plan, index
        own, name = plan.stages[index], plan.stage_name(index)
        program = model.record(range(own.layers[0], own.layers[1] + 1))
        program = with_paging(program, plan.cache is not None, own.rows_on_demand)
        storage = Storage(plan.reads, cache, plan.cache.prefetch if plan.cache else "off")
        with (
            named_failures(name),
            progress(f"loading {name}", sum(each.nbytes for each in program.tensors)) as advance,
        ):
            self._backend = open_backend(
                own.backend, program, plan.capacity, own.device, own.threads, advance, storage
            )
        self._listener = RingListener()
        self.address = self._listener.address

    def serve(self, downstream_address: str) -> None:
        """Work until either neighbour goes. Closing the links then ends the other neighbour too."""
        with ExitStack() as links, suppress(LinkClosed):
            links.callback(self._listener.close)
            size = self._plan.links[self._index + 1]
            downstream = links.enter_context(closing(RingSender(downstream_address, size)))
            upstream = links.enter_context(closing(self._listener.accept()))
            downstream.send({"error": _report(self._relay(upstream, downstream))})

    def _relay(self, upstream: Receiver, downstream: Sender) -> str:
        """Returns why it stopped."""
        name = self._plan.stage_name
        while True:
            try:
                header, streams = upstream.receive()
            except LinkClosed:
                return f"{name(self._index - 1)} died" if self._index else "the pipeline was closed"
            if "error" in header:
                return header["error"]
            try:
                downstream.send(*self._process(header, streams))
            except LinkClosed:
                raise
            except Exception as error:
                return f"{name(self._index)} failed: {type(error).__name__}: {error}"

    def _process(self, header: Header, streams: list[Rows]) -> tuple[Header, list[Rows]]:
        if "spoiled" in header:
            return header, []
        started, busy = time.perf_counter(), header["busy"]
        try:
            streams = self._backend.forward([Chunk(*chunk) for chunk in header["chunks"]], streams)
        except OSError as error:
            return {"spoiled": _report(str(error))}, []
        if self._index == len(self._plan.stages) - 1:
            header, streams = (
                {"picks": self._pick([Score(*score) for score in header["scores"]], streams)},
                [],
            )
        return header | {"busy": [*busy, time.perf_counter() - started]}, streams

    def _pick(self, scores: list[Score], streams: list[Rows]) -> list[Pick | None]:
        picks: list[Pick | None] = []
        for first in range(0, len(scores), self._plan.capacity.head_rows):
            group = scores[first : first + self._plan.capacity.head_rows]
            rows = [score.row for score in group]
            picks += map(pick, self._backend.logits([stream[rows] for stream in streams]), group)
        return picks


def _report(text: str) -> str:
    """Fits any slot. A path may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()[:_MAX_REPORT_CHARACTERS]
