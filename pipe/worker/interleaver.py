"""The interleaver orders a stage's micro-batches. While one waits for the pool or a GPU, another computes.

None overtakes an earlier one, since they may share a sequence, whose state must be written in order: a step
runs only once the micro-batch ahead has reached every layer that the step touches. So micro-batches need not
pause at the same places. The oldest that can go on has the turn, so that the next stage gets it soonest.
"""

import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from pipe.backends.backend import NeedsExpertReply, NeedsGpu, NeedsPool, Pause, Rows
from pipe.protocol.messages import BatchFailed, BatchOutcome, MicroBatch, StageTimes, fit_cause, send
from pipe.transport.link import Receiver, Sender, wait_for
from pipe.worker.expert_pool import ExpertClient, PoolGone

StageOutput = MicroBatch | BatchOutcome
Work = Generator[Pause, Rows | None, StageOutput]

_BEFORE_ANY_LAYER = Pause(until=0)
_QUEUED_ON_A_GPU = 2  # these keep it busy. More would leave the stage in a bunch, and the next one idle


@dataclass(eq=False)
class ActiveBatch:
    """This is a micro-batch from its arrival at a stage until it leaves."""

    begin: Callable[[int], Work] | None  # takes the number of a frame; None if it failed in an earlier stage
    has_copies: bool = False
    arrived: float = field(default_factory=time.monotonic)
    frame: int | None = None
    work: Work | None = None
    reached: int = 0  # it has written or queued the state of the layers before this one
    pause: Pause = _BEFORE_ANY_LAYER  # where it stands
    result: StageOutput | None = None
    started: float = 0.0
    busy: float = 0.0
    pool_busy: float = 0.0
    stalled_before: float = 0.0

    @property
    def needs_reply(self) -> bool:
        return isinstance(self.pause.need, NeedsExpertReply)


class Interleaver:
    """The interleaver gives the micro-batches their turns, and sends each on when it is finished."""

    def __init__(
        self, frames: int, downstream: Sender, pool: ExpertClient | None, stalled: Callable[[], float]
    ) -> None:
        self.turns = 0  # grows for as long as the stage makes progress
        self.computing = False  # within a turn
        self._free_frames = list(reversed(range(frames)))
        self._downstream, self._pool, self._stalled = downstream, pool, stalled
        self._active: deque[ActiveBatch] = deque()  # in order of arrival, which is also how they leave
        self._submitted: deque[ActiveBatch] = deque()  # the pool replies in this order

    def add(self, batch: MicroBatch, begin: Callable[[int], Work]) -> None:
        self._active.append(ActiveBatch(begin, bool(batch.copies)))

    def pass_on(self, failure: BatchFailed) -> None:
        """Sends an earlier stage's failure downstream, in its turn."""
        self._active.append(ActiveBatch(None, result=failure))

    def work_until_readable(self, upstream: Receiver) -> bool:
        """Takes turns until a message arrives. Returns False if the pool has gone instead."""
        while True:
            self._send_finished()
            ready = self._unhindered()
            runnable = [active for active in ready if not active.needs_reply]
            reply_due = self._submitted and self._submitted[0].needs_reply and self._submitted[0] in ready
            # With nothing submitted, the link can only be telling of the pool's end.
            listen = self._pool and (reply_due or not self._submitted)
            ends = [upstream, self._pool.replies] if self._pool and listen else [upstream]
            readable = wait_for(ends, block=not runnable)
            if upstream in readable:
                return True
            if readable:
                if not reply_due:
                    return False
                runnable = [active for active in ready if active in runnable or active is self._submitted[0]]
            try:
                self._take_turn(self._choose(runnable))
            except PoolGone:
                return False

    def _choose(self, runnable: list[ActiveBatch]) -> ActiveBatch:
        """Returns the oldest that need not wait for the GPU, or else the oldest."""
        queued = 0
        for active in self._active if len(runnable) > 1 else ():
            need = active.pause.need
            if active in runnable and (not isinstance(need, NeedsGpu) or need.is_due()):
                return active
            queued += isinstance(need, NeedsGpu)
            if queued == _QUEUED_ON_A_GPU:
                break
        return runnable[0]

    def _unhindered(self) -> list[ActiveBatch]:
        """Returns the micro-batches whose next step would overtake no earlier one."""
        found: list[ActiveBatch] = []
        ahead: ActiveBatch | None = None
        for active in self._active:
            if active.result:
                continue
            if active.work:
                free = not ahead or ahead.reached >= active.pause.until
            else:
                # A copy of state covers all layers at once, so all earlier work must be over.
                follows = not ahead or (ahead.work is not None and not active.has_copies)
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
            self._step(active, active.work)
            # With nothing ahead and nothing to wait for, it would only be chosen again.
            while active is self._active[0] and active.pause.need is None:
                self._step(active, active.work)
        except StopIteration as end:
            active.result = end.value
        except OSError as error:
            if active in self._submitted:  # nobody would take its reply, which all later ones queue behind
                raise
            active.work.close()
            active.result = BatchFailed(fit_cause(str(error)))
        self.computing = False
        active.busy += time.monotonic() - began

    def _step(self, active: ActiveBatch, work: Work) -> None:
        rows = None
        if active.needs_reply:
            assert self._pool
            self._submitted.popleft()
            reply = self._pool.collect()
            rows, active.pool_busy = reply.rows, active.pool_busy + reply.busy_seconds
        active.reached, active.pause = active.pause.until, work.send(rows)
        if isinstance(need := active.pause.need, NeedsPool):
            assert self._pool
            self._pool.submit(*need)
            self._submitted.append(active)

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
