"""The interleaver orders a stage's micro-batches. While one waits for the pool or a GPU, another computes.

None overtakes an earlier one, since they may share a sequence, whose state must be written in order: a step
runs only once the micro-batch ahead has reached every layer that the step touches. So micro-batches need not
pause at the same places. The oldest that can go on has the turn, so that the next stage gets it soonest.
"""

import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from pipe.backends.backend import NeedsGpu, NeedsPool, Pause
from pipe.backends.pool_client import PoolClient
from pipe.protocol.messages import BatchFailed, BatchOutcome, MicroBatch, StageTimes, fit_cause, send
from pipe.transport.link import Receiver, Sender, wait_for

StageOutput = MicroBatch | BatchOutcome
Work = Generator[Pause, None, StageOutput]

_BEFORE_ANY_LAYER = Pause(until=0)
_QUEUED_ON_A_GPU = 2  # on one stream, these keep it busy. More would leave the stage in a bunch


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
    def lacks_reply(self) -> bool:
        return isinstance(need := self.pause.need, NeedsPool) and not need.mailbox.has_reply()


class Interleaver:
    """The interleaver gives the micro-batches their turns, and sends each on when it is finished."""

    def __init__(
        self, frames: int, downstream: Sender, pool: PoolClient | None, stalled: Callable[[], float]
    ) -> None:
        self.turns = 0  # grows for as long as the stage makes progress
        self.last_turn = 0.0
        self.computing = False  # within a turn
        self._free_frames = list(reversed(range(frames)))
        self._downstream, self._pool, self._stalled = downstream, pool, stalled
        self._active: deque[ActiveBatch] = deque()  # in order of arrival, which is also how they leave

    def add(self, batch: MicroBatch, begin: Callable[[int], Work]) -> None:
        self._active.append(ActiveBatch(begin, bool(batch.copies or batch.transfers)))

    def pass_on(self, failure: BatchFailed) -> None:
        """Sends an earlier stage's failure downstream, in its turn."""
        self._active.append(ActiveBatch(None, result=failure))

    def work_until_readable(self, upstream: Receiver) -> None:
        """Takes turns until a message arrives. Raises PoolGone if the pool goes first."""
        while True:
            self._send_finished()
            if not self._active:
                self._await_message(upstream)
                return
            if wait_for([upstream], block=False):
                return
            if active := self._await_turn(upstream):
                if self._pool:
                    self._pool.interruptions = [upstream.fileno()] if len(self._active) == 1 else None
                self._take_turn(active)

    def _await_message(self, upstream: Receiver) -> None:
        while upstream not in wait_for([upstream, self._pool] if self._pool else [upstream]):
            assert self._pool
            self._pool.check()

    def _await_turn(self, upstream: Receiver) -> ActiveBatch | None:
        """Returns the micro-batch whose turn it is, or None once a message or a reply may have come."""
        ready = self._unhindered()
        runnable = [active for active in ready if not active.lacks_reply]
        if len(runnable) > 1 and (due := self._oldest_due(runnable)):
            return due
        needs = (active.pause.need for active in ready if active not in runnable)
        awaited = [need.mailbox for need in needs if isinstance(need, NeedsPool)]
        descriptors = [upstream.fileno()]
        if not runnable:
            assert self._pool
            self._pool.await_reply(awaited, descriptors)
            return None
        oldest, need = runnable[0], runnable[0].pause.need
        if not (isinstance(need, NeedsGpu) and need.wait):
            return oldest
        if self._pool and awaited:
            if self._pool.expect_reply(awaited):
                return None
            descriptors.append(self._pool.fileno())
        self._count_pool_time(oldest)
        began, done = time.monotonic(), need.wait(descriptors)
        # The GPU may have waited for the pool in its turn, and that time must not count twice.
        oldest.busy += max(time.monotonic() - began - self._count_pool_time(oldest), 0.0)
        return oldest if done else None

    def _oldest_due(self, runnable: list[ActiveBatch]) -> ActiveBatch | None:
        """Returns the oldest that need not wait for the GPU."""
        queued = 0
        for active in self._active:
            need = active.pause.need
            if active in runnable and (not isinstance(need, NeedsGpu) or need.is_due()):
                return active
            queued += isinstance(need, NeedsGpu) and not need.wait
            if queued == _QUEUED_ON_A_GPU:
                break
        return None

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
        self.last_turn = began = time.monotonic()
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
            assert active.frame is not None
            if self._pool and self._pool.mailboxes[active.frame].is_open():
                raise  # the frame's next micro-batch would get this one's reply
            active.work.close()
            active.result = BatchFailed(fit_cause(str(error)))
        self.computing = False
        active.busy += time.monotonic() - began

    def _step(self, active: ActiveBatch, work: Work) -> None:
        active.reached, active.pause = active.pause.until, next(work)

    def _count_pool_time(self, active: ActiveBatch) -> float:
        """Updates its times, and returns how long the pool has computed for it since the last call."""
        if not self._pool or active.frame is None:
            return 0.0
        computed, waited = self._pool.mailboxes[active.frame].take_seconds()
        active.pool_busy, active.busy = active.pool_busy + computed, active.busy - waited
        return computed

    def _send_finished(self) -> None:
        while self._active and (result := self._active[0].result):
            active = self._active.popleft()
            stalled = self._stalled() - active.stalled_before if active.work else 0.0
            self._count_pool_time(active)
            own = StageTimes(
                active.arrived, active.started, time.monotonic(), active.busy, active.pool_busy, stalled
            )
            if not isinstance(result, BatchFailed):
                result = result._replace(times=[*result.times, own])
            send(self._downstream, result)
            if active.frame is not None:
                self._free_frames.append(active.frame)
