"""The interleaver orders a stage's micro-batches. While one waits for the pool or a GPU, another computes.

None overtakes an earlier one, since they may share a sequence, whose state must be written in order. The
oldest that can go on has the turn, so that the next stage gets it as soon as can be.

The coordinator puts two keys into headers:
  "follows": this micro-batch and the one before it each hold one chunk, and this goes on from that.
  "voids": so many micro-batches just before this one are void.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pipe.backends.backend import NeedsExpertReply, NeedsGpu, Pause, Rows
from pipe.errors import PipelineError
from pipe.protocol.messages import ExpertRequest, Sample, StageTimes, report
from pipe.transport.link import Header, LinkClosed, Receiver, Sender, wait_for
from pipe.worker.sampler import NO_TOKEN

Message = tuple[Header, list[Rows]]
Work = Generator[Pause, Rows | None, Message]

_QUEUED_ON_A_GPU = 2  # these keep it busy. More would leave the stage in a bunch, and the next one idle


class PoolLink(NamedTuple):
    questions: Sender
    answers: Receiver


class _PoolGone(Exception):
    pass


@dataclass(eq=False)
class ActiveBatch:
    header: Header
    begin: Callable[[int], Work]  # takes the number of a frame
    arrived: float = field(default_factory=time.monotonic)
    frame: int | None = None
    work: Work | None = None
    steps_taken: int = 0
    pause: Pause = None  # where it stands
    result: Message | None = None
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

    def add(self, header: Header, begin: Callable[[int], Work]) -> None:
        self._active.append(ActiveBatch(header, begin, result=(header, []) if "spoiled" in header else None))

    def work_until_readable(self, upstream: Receiver) -> bool:
        """False if the pool has gone."""
        while True:
            self._send_finished()
            ready = self._unhindered()
            runnable = [active for active in ready if not active.needs_answer]
            answer_due = self._asked and self._asked[0].needs_answer and self._asked[0] in ready
            # With nothing asked, the link can only be telling of the pool's end.
            listen = self._pool and (answer_due or not self._asked)
            ends = [upstream, self._pool.answers] if self._pool and listen else [upstream]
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
                follows = not ahead or (ahead.steps_taken > 0 and not active.header.get("copies"))
                free = follows and bool(self._free_frames)
            if free:
                found.append(active)
            ahead = active
        return found

    def _take_turn(self, active: ActiveBatch) -> None:
        self.turns += 1
        began = time.monotonic()
        if not active.work:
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
            active.result = {"spoiled": report(str(error))}, []
        else:
            active.pause = pause
            if isinstance(pause, ExpertRequest):
                self._ask(active, pause)
        self.computing = False
        active.steps_taken += 1
        active.busy += time.monotonic() - began

    def _ask(self, active: ActiveBatch, question: ExpertRequest) -> None:
        assert self._pool
        try:
            self._pool.questions.send(
                {"layer": question.layer, "first": question.first}, [question.x, question.route]
            )
        except LinkClosed as error:
            raise _PoolGone from error
        self._asked.append(active)

    def _take_answer(self, active: ActiveBatch) -> Rows:
        assert self._pool
        self._asked.popleft()
        try:
            header, matrices = self._pool.answers.receive()
        except LinkClosed as error:
            raise _PoolGone from error
        if "spoiled" in header:
            raise OSError(header["spoiled"])
        if "error" in header:
            raise PipelineError(header["error"])
        active.pool_busy += header["busy"]
        return matrices[0]

    def _send_finished(self) -> None:
        while self._active and (result := self._active[0].result):
            active, (header, streams) = self._active.popleft(), result
            stalled = self._stalled() - active.stalled_before if active.work else 0.0
            own = StageTimes(
                active.arrived, active.started, time.monotonic(), active.busy, active.pool_busy, stalled
            )
            self._downstream.send(header | {"times": [*active.header["times"], own]}, streams)
            if active.frame is not None:
                self._free_frames.append(active.frame)


class Discards:
    def __init__(self, slots: int) -> None:
        self._recent: deque[Header] = deque(maxlen=slots)
        self._next_token: int | None = None  # that the newest of them has led to, once the last stage knows

    def admit(self, header: Header) -> None:
        for back in range(header.get("voids", 0)):
            self._recent[-1 - back]["skipped"] = True
        if "follows" in header and ("skipped" in self._recent[-1] or _starts_wrong(header, self._next_token)):
            header["skipped"] = True
        self._recent.append(header)
        self._next_token = None

    def judge(self, header: Header, picks: Sequence[Sample | None]) -> None:
        """The last stage knows of a wrong draft before the coordinator does."""
        if len(header["chunks"]) != 1 or not picks:
            return
        *checked, token = (picked.token if picked else NO_TOKEN for picked in picks)
        if checked and checked != header["chunks"][0][0][-len(checked) :]:
            token = NO_TOKEN
        later: list[Header] = []
        for each in reversed(self._recent):
            if each is header:
                break
            later.insert(0, each)
        if not later:
            self._next_token = token
        elif "follows" in later[0] and _starts_wrong(later[0], token):
            for each in later:
                if "follows" not in each:
                    break
                each["skipped"] = True


def _starts_wrong(header: Header, token: int | None) -> bool:
    return token is not None and header["chunks"][0][0][0] != token
