"""A stage runs a range of layers on one device, between two links of the pipeline."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipe.backends.backend import FINISHED, JoinedStores, Pause, Rows, Storage, Streaming
from pipe.backends.pool_client import PoolClient
from pipe.backends.registry import check_backend, open_backend
from pipe.experts.cache import ExpertCache
from pipe.experts.mailbox import PoolGone
from pipe.experts.profile import load_profile
from pipe.models.model import Model
from pipe.planning.plan import Plan
from pipe.program.batch import STATE_GROUPS
from pipe.program.ops import Experts
from pipe.program.program import Program
from pipe.program.rewrites import moe_layers, stage_program
from pipe.progress import progress
from pipe.protocol.messages import (
    BatchFailed,
    BatchSkipped,
    MicroBatch,
    PipelineFailed,
    fit_cause,
    receive,
    send,
    unexpected,
)
from pipe.transport.link import LinkClosed, MalformedMessage, Receiver, Sender
from pipe.worker.discards import DiscardMark, Discards
from pipe.worker.interleaver import Interleaver, Work
from pipe.worker.loading import named_failures, open_mtp
from pipe.worker.mtp import MtpHead
from pipe.worker.parked_state import ParkedState
from pipe.worker.sampler import sample_batch
from pipe.worker.state_files import open_state_files, prepare_folder


def check_stage(plan: Plan, index: int, model: Model) -> None:
    """Checks a stage's kernels before it loads, while no expert cache has taken the RAM that this needs."""
    own, (program, streamed) = plan.stages[index], _record(plan, index, model)
    with named_failures(plan.stage_name(index)):
        check_backend(own.backend, program, plan.capacity, own.device, streamed, own.gpu_uuid)
        if program.head and plan.mtp:
            check_backend(own.backend, open_mtp(plan, model), plan.mtp.capacity, own.device, (), own.gpu_uuid)


def _record(plan: Plan, index: int, model: Model) -> tuple[Program, tuple[Experts, ...]]:
    """Returns a stage's program, and the pooled layers that it may stream."""
    own = plan.stages[index]
    whole = model.record(range(own.layers[0], own.layers[1] + 1))
    streamed = moe_layers(whole, own.streamed)
    return stage_program(whole, own.resident, own.pool is not None, own.rows_on_demand), streamed


class Stage:
    """A stage serves micro-batches. Making one loads its layers and takes all of its memory."""

    def __init__(self, plan: Plan, index: int, model: Model, cache: ExpertCache | None) -> None:
        self._plan, self._index, self._cache = plan, index, cache
        self._discards = Discards(plan.links[index].slots)
        self.interleaver: Interleaver | None = None  # while it serves
        self._pool: PoolClient | None = None
        own, name = plan.stages[index], plan.stage_name(index)
        host, (program, streamed) = plan.hosts[own.host], _record(plan, index, model)
        self._is_last = program.head is not None
        self._widths = [value.width for value in program.body.outputs]
        streaming = None
        if streamed:
            streaming = Streaming(streamed, own.streamed, own.stream_from_unpinned, own.pin_bytes)
        planned, profile = plan.cache_on(own.host), None
        if own.adaptive and cache and planned and planned.profile:
            profile = load_profile(Path(planned.profile), model.checkpoint, cache.pages)
        prefetch = planned.prefetch if planned else "off"
        storage = Storage(host.reads, cache, prefetch, streaming, adaptive=own.adaptive, profile=profile)
        prepare_folder(plan)  # a wrong --cache-dir is refused before the weights are read
        with (
            named_failures(name),
            progress(f"loading {name}", sum(each.nbytes for each in program.tensors)) as advance,
        ):
            self._backend = open_backend(
                own.backend, program, plan.capacity, own.device, own.threads, advance, storage, own.gpu_uuid
            )
        self._mtp = self._load_mtp(model) if self._is_last else None
        self._state = JoinedStores(self._backend, self._mtp.state) if self._mtp else self._backend
        sizes = {group: self._state.block_bytes(group) for group in STATE_GROUPS}
        ram_bytes, files = (
            plan.parking.ram_bytes[index] if plan.parking else 0,
            open_state_files(plan, index, sizes),
        )
        self._parked = ParkedState(self._state, sizes, ram_bytes, files, lists=self._is_last)

    def join_pool(self, address: str) -> PoolClient:
        """Connects to its host's pool. The caller closes the client once the stage has stopped serving."""
        planned, cache = self._plan.pool_on(self._plan.stages[self._index].host), self._cache
        assert planned and cache
        self._pool = PoolClient(address, planned.mailboxes, lambda: cache.stats().bytes_read)
        return self._pool

    def serve(self, upstream: Receiver, downstream: Sender) -> None:
        """Works until a neighbour goes, and tells the next stage why."""
        for memory in (upstream.memory, downstream.memory):
            self._backend.expect_traffic(memory)
        with suppress(LinkClosed):
            send(downstream, PipelineFailed(fit_cause(self._relay(upstream, downstream))))

    def close(self) -> None:
        """Lets go of its device. This waits for the whole GPU, so no stage of the process may be working."""
        self._parked.close()
        if self._mtp:
            self._mtp.close()
        self._backend.close()
        for mailbox in self._pool.mailboxes if self._pool else ():
            mailbox.unwatch()  # no GPU waits any more, so the client's guard can end

    def _load_mtp(self, model: Model) -> MtpHead | None:
        plan, own = self._plan, self._plan.stages[self._index]
        if not plan.mtp:
            return None
        # Through the page cache, the rows of frequent tokens need no disk.
        program, storage = open_mtp(plan, model), Storage(replace(plan.hosts[own.host].reads, direct=False))
        with (
            named_failures("the MTP head"),
            progress("loading the MTP head", sum(each.nbytes for each in program.tensors)) as advance,
        ):
            place = own.device, own.threads, advance, storage, own.gpu_uuid
            backend = open_backend(own.backend, program, plan.mtp.capacity, *place, beside=self._backend)
            return MtpHead(backend, program, plan.mtp)

    def _relay(self, upstream: Receiver, downstream: Sender) -> str:
        """Returns why it stopped."""
        name = self._plan.stage_name
        self.interleaver = interleaver = Interleaver(
            self._plan.capacity.frames, downstream, self._pool, partial(_stall_seconds, self._cache)
        )
        try:
            if self._pool:
                self._backend.connect(self._pool)
            while True:
                interleaver.work_until_readable(upstream)
                if cause := self._take_message(upstream, downstream, interleaver):
                    return cause
        except MalformedMessage as error:
            return f"{name(self._index)} got a malformed message: {error}"
        except LinkClosed:
            raise
        except PoolGone as error:
            return str(error)
        except Exception as error:
            return f"{name(self._index)} failed: {type(error).__name__}: {error}"

    def _take_message(self, upstream: Receiver, downstream: Sender, interleaver: Interleaver) -> str | None:
        """Queues the next micro-batch, or returns why none will come."""
        try:
            message = receive(upstream)
        except MalformedMessage:
            raise
        except LinkClosed:
            return (
                f"{self._plan.stage_name(self._index - 1)} died" if self._index else "the pipeline was closed"
            )
        match message:
            case MicroBatch():
                rows = sum(len(chunk.tokens) for chunk in message.chunks)
                outputs = downstream.reserve(
                    [] if self._is_last or not rows else [(rows, width) for width in self._widths]
                )
                interleaver.add(
                    message, partial(self._steps, message, self._discards.admit(message), outputs)
                )
            case BatchFailed():
                downstream.reserve([])  # slots are sent in the order in which they were reserved
                self._discards.admit(message)
                interleaver.pass_on(message)
            case PipelineFailed():
                return message.cause or "an earlier stage failed"
            case _:
                raise unexpected(message)
        return None

    def _steps(self, batch: MicroBatch, mark: DiscardMark, outputs: Sequence[Rows], frame: int) -> Work:
        if self._mtp and (batch.transfers or batch.copies):
            self._mtp.catch_up()
        if batch.transfers:
            batch = batch._replace(report=self._parked.transfer(batch.transfers, batch.report))
        for copy in batch.copies:
            self._state.copy_state(copy)
        if mark.skipped or not batch.chunks:
            skipped = batch._replace(skipped=True, streams=())
            return BatchSkipped(batch.times, batch.report) if self._is_last else skipped
        streams = yield from self._backend.steps(frame, batch.chunks, batch.streams, outputs)
        if not self._is_last:
            return batch._replace(skipped=mark.skipped, streams=streams)
        result = sample_batch(self._backend, frame, batch, streams, self._plan.capacity.head_rows)
        self._discards.check_drafts(batch, mark, result.samples)
        if self._mtp:
            yield Pause(FINISHED)  # the head's state is written in order too
            if not mark.skipped:  # which the one ahead may have found out meanwhile
                return self._mtp.follow(batch, streams[0], result)
        return result


def _stall_seconds(cache: ExpertCache | None) -> float:
    return cache.stats().stall_seconds if cache else 0.0
