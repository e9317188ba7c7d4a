"""The interleaver orders a stage's micro-batches. While one waits for the pool or a GPU, another computes.

None overtakes an earlier one, since they may share a sequence, whose state must be written in order. The
oldest that can go on has the turn, so that the next stage gets it as soon as can be.
"""

import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

from pipe.backends.backend import NeedsExpertReply, NeedsGpu, Pause, Rows
from pipe.errors import PipelineError
from pipe.protocol.messages import (
    BatchFailed,
    BatchOutcome,
    ExpertReply,
    ExpertRequest,
    MicroBatch,
    PipelineFailed,
    StageTimes,
    fit_cause,
    receive,
    send,
    unexpected,
)
from pipe.transport.link import LinkClosed, Receiver, Sender, wait_for

StageOutput = MicroBatch | BatchOutcome
Work = Generator[Pause, Rows | None, StageOutput]

_QUEUED_ON_A_GPU = 2  # these keep it busy. More would leave the stage in a bunch, and the next one idle


class PoolLink(NamedTuple):
    requests: Sender
    replies: Receiver


class _PoolGone(Exception):
    pass


@dataclass(eq=False)
class ActiveBatch:
    begin: Callable[[int], Work] | None  # takes the number of a frame; None if it failed in an earlier stage
    has_copies: bool = False
    arrived: float = field(default_factory=time.monotonic)
    frame: int | None = None
    work: Work | None = None
    steps_taken: int = 0
    pause: Pause = None  # where it stands
    result: StageOutput | None = None
    started: float = 0.0
    busy: float = 0.0
    pool_busy: float = 0.0
    stalled_before: float = 0.0

    @property
    def needs_answer(self) -> bool:
        return isinstance(self.pause, NeedsExpertReply)


class Interleaver:
    def __init__(
        self, frames: int, downstream: Sender, pool: PoolLink | None, stalled: Callable[[], float]
    ) -> None:
        self.turns = 0  # grows for as long as the stage makes progress
        self.computing = False  # within a turn
        self._free_frames = list(reversed(range(frames)))
        self._downstream, self._pool, self._stalled = downstream, pool, stalled
        self._active: deque[ActiveBatch] = deque()  # in order of arrival, which is also how they leave
        self._asked: deque[ActiveBatch] = deque()  # the pool answers in this order

    def add(self, batch: MicroBatch, begin: Callable[[int], Work]) -> None:
        self._active.append(ActiveBatch(begin, bool(batch.copies)))

    def pass_on(self, failure: BatchFailed) -> None:
        """Sends an earlier stage's failure downstream, in its turn."""
        self._active.append(ActiveBatch(None, result=failure))

    def work_until_readable(self, upstream: Receiver) -> bool:
        """False if the pool has gone."""
        while True:
            self._send_finished()
            ready = self._unhindered()
            runnable = [active for active in ready if not active.needs_answer]
            answer_due = self._asked and self._asked[0].needs_answer and self._asked[0] in ready
            # With nothing asked, the link can only be telling of the pool's end.
            listen = self._pool and (answer_due or not self._asked)
            ends = [upstream, self._pool.replies] if self._pool and listen else [upstream]
            readable = wait_for(ends, block=not runnable)
            if upstream in readable:
                return True
            if readable:
                if not answer_due:
                    return False
                runnable = [active for active in ready if active in runnable or active is self._asked[0]]
            try:
                self._take_turn(self._choose(runnable))
            except _PoolGone:
                return False

    def _choose(self, runnable: list[ActiveBatch]) -> ActiveBatch:
        """Returns the oldest that need not wait for the GPU, or else the oldest."""
        queued = 0
        for active in self._active if len(runnable) > 1 else ():
            pause = active.pause
            if active in runnable and (not isinstance(pause, NeedsGpu) or pause.is_due()):
                return active
            queued += isinstance(pause, NeedsGpu)
            if queued == _QUEUED_ON_A_GPU:
                break
        return runnable[0]

    def _unhindered(self) -> list[ActiveBatch]:
        """Those that earlier ones let take a step."""
        found: list[ActiveBatch] = []
        ahead: ActiveBatch | None = None
        for active in self._active:
            if active.result:
                continue
            if active.work:
                free = not ahead or ahead.steps_taken > active.steps_taken
            else:
                # A copy of state covers all layers at once, so all earlier work must be over.
                follows = not ahead or (ahead.steps_taken > 0 and not active.has_copies)
                free = follows and bool(self._free_frames)
            if free:
                found.append(active)
            ahead = active
        return found

    def _take_turn(self, active: ActiveBatch) -> None:
        self.turns += 1
        began = time.monotonic()
        if not active.work:
            assert active.begin
            active.frame = self._free_frames.pop()
            active.work, active.started = active.begin(active.frame), began
            active.stalled_before = self._stalled()
        self.computing = True
        try:
            pause = active.work.send(self._take_answer(active) if active.needs_answer else None)
        except StopIteration as end:
            active.result = end.value
        except OSError as error:
            if active in self._asked:  # nobody would take its answer, which all later ones queue behind
                raise
            active.work.close()
            active.result = BatchFailed(fit_cause(str(error)))
        else:
            active.pause = pause
            if isinstance(pause, ExpertRequest):
                self._ask(active, pause)
        self.computing = False
        active.steps_taken += 1
        active.busy += time.monotonic() - began

    def _ask(self, active: ActiveBatch, request: ExpertRequest) -> None:
        assert self._pool
        try:
            send(self._pool.requests, request)
        except LinkClosed as error:
            raise _PoolGone from error
        self._asked.append(active)

    def _take_answer(self, active: ActiveBatch) -> Rows:
        assert self._pool
        self._asked.popleft()
        try:
            reply = receive(self._pool.replies)
        except LinkClosed as error:
            raise _PoolGone from error
        match reply:
            case ExpertReply():
                active.pool_busy += reply.busy_seconds
                return reply.rows
            case BatchFailed():
                raise OSError(reply.cause)
            case PipelineFailed():
                raise PipelineError(reply.cause)
            case _:
                raise unexpected(reply)

    def _send_finished(self) -> None:
        while self._active and (result := self._active[0].result):
            active = self._active.popleft()
            stalled = self._stalled() - active.stalled_before if active.work else 0.0
            own = StageTimes(
                active.arrived, active.started, time.monotonic(), active.busy, active.pool_busy, stalled
            )
            if not isinstance(result, BatchFailed):
                result = result._replace(times=[*result.times, own])
            send(self._downstream, result)
            if active.frame is not None:
                self._free_frames.append(active.frame)
