"""One stage of the pipeline: a range of layers on one device, between two links."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pipe.backends.backend import Rows, Storage, Streaming
from pipe.backends.registry import check_backend, open_backend
from pipe.experts.cache import ExpertCache
from pipe.models.model import Model
from pipe.planning.plan import Plan
from pipe.program.batch import Chunk, StateCopy
from pipe.program.ops import Experts
from pipe.program.program import Program
from pipe.program.rewrites import moe_layers, stage_program
from pipe.progress import progress
from pipe.protocol.messages import report
from pipe.transport.link import Header, LinkClosed, Receiver, Sender
from pipe.worker.interleaver import Discards, Interleaver, PoolLink, Work
from pipe.worker.loading import named_failures
from pipe.worker.sampler import score_rows


def check_stage(plan: Plan, index: int, model: Model) -> None:
    """Checks a stage's kernels before it loads, while no expert cache has taken the RAM that this needs."""
    own, (program, streamed) = plan.stages[index], _record(plan, index, model)
    with named_failures(plan.stage_name(index)):
        check_backend(own.backend, program, plan.capacity, own.device, streamed, own.card)


def _record(plan: Plan, index: int, model: Model) -> tuple[Program, tuple[Experts, ...]]:
    """Returns a stage's program, and the pooled layers that it may stream."""
    own = plan.stages[index]
    whole, outside = model.record(range(own.layers[0], own.layers[1] + 1)), dict(own.outside)
    streamed = moe_layers(whole, outside) if own.stream_from else ()
    return stage_program(whole, outside, own.pooled, own.rows_on_demand), streamed


class Stage:
    """Making one loads its layers and takes all of its memory."""

    def __init__(self, plan: Plan, index: int, model: Model, cache: ExpertCache | None) -> None:
        self._plan, self._index, self._cache = plan, index, cache
        self._discards = Discards(plan.links[index].slots)
        self.interleaver: Interleaver | None = None  # while it serves
        own, name = plan.stages[index], plan.stage_name(index)
        host, (program, streamed) = plan.hosts[own.host], _record(plan, index, model)
        self._is_last = program.head is not None
        self._widths = [value.width for value in program.body.outputs]
        streaming = None
        if streamed and own.stream_from:
            streaming = Streaming(streamed, own.stream_from, own.stream_from_unpinned, own.pin_bytes)
        storage = Storage(host.reads, cache, host.cache.prefetch if host.cache else "off", streaming)
        with (
            named_failures(name),
            progress(f"loading {name}", sum(each.nbytes for each in program.tensors)) as advance,
        ):
            self._backend = open_backend(
                own.backend, program, plan.capacity, own.device, own.threads, advance, storage, own.card
            )

    def serve(self, upstream: Receiver, downstream: Sender, pool: PoolLink | None = None) -> None:
        """Works until a neighbour goes, and tells the next stage why."""
        for memory in (upstream.memory, downstream.memory, *([pool.answers.memory] if pool else ())):
            self._backend.expect_traffic(memory)
        with suppress(LinkClosed):
            downstream.send({"error": report(self._relay(upstream, downstream, pool))})

    def close(self) -> None:
        """Lets go of its device. This waits for the whole GPU, so no stage of the process may be working."""
        self._backend.close()

    def _relay(self, upstream: Receiver, downstream: Sender, pool: PoolLink | None) -> str:
        """Returns why it stopped."""
        name = self._plan.stage_name
        self.interleaver = interleaver = Interleaver(
            self._plan.capacity.frames, downstream, pool, self._stalled
        )
        while True:
            try:
                if not interleaver.work_until_readable(upstream):
                    return "the expert pool died"
            except LinkClosed:
                raise
            except Exception as error:
                return f"{name(self._index)} failed: {type(error).__name__}: {error}"
            try:
                header, streams = upstream.receive()
            except LinkClosed:
                return f"{name(self._index - 1)} died" if self._index else "the pipeline was closed"
            if "error" in header:
                return header["error"]
            rows = sum(len(tokens) for tokens, _, _ in header.get("chunks", ()))
            outputs = downstream.reserve([] if self._is_last else [(rows, width) for width in self._widths])
            self._discards.admit(header)
            interleaver.add(header, partial(self._steps, header, streams, outputs))

    def _steps(self, header: Header, streams: Sequence[Rows], outputs: Sequence[Rows], frame: int) -> Work:
        for copy in header.get("copies", ()):
            self._backend.copy_state(StateCopy(*copy))
        if "skipped" in header:
            return {"skipped": True} if self._is_last else header, []
        chunks = [Chunk(*chunk) for chunk in header["chunks"]]
        results = yield from self._backend.steps(frame, chunks, streams, outputs)
        if not self._is_last:
            return header, results
        scored = score_rows(self._backend, header, results, self._plan.capacity.head_rows)
        self._discards.judge(header, scored["picks"])
        return scored, []

    def _stalled(self) -> float:
        return self._cache.stats().stall_seconds if self._cache else 0.0
