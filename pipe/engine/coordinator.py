"""The coordinator feeds the first stage and listens to the last. It owns every request, and no tensor."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

from pipe.engine.dispatcher import Dispatcher
from pipe.engine.request_state import Event as Event
from pipe.engine.request_state import Listener, OnPrefill, OnProgress, RequestState
from pipe.engine.speculation.draft_model import Drafter, DraftModel
from pipe.engine.stats import Stats
from pipe.errors import PipelineError
from pipe.experts.cache import ExpertCache
from pipe.planning.plan import Plan
from pipe.protocol.messages import (
    BatchFailed,
    BatchResult,
    BatchSkipped,
    BatchTiming,
    PipelineFailed,
    receive,
    send,
    unexpected,
)
from pipe.protocol.request import Prefill, Request, Token
from pipe.transport.link import LinkClosed, MalformedMessage, Receiver, Sender

_HELPER_THREADS = 32  # started on demand; so many slow constraints would delay the other constrained ones

MOST_SAVING_SECONDS, _SAVING_POLL_SECONDS = 10.0, 0.01  # at closing, for --cache-dir


class Coordinator:
    """This runs the dispatcher behind a lock, between two links. Any thread may use it.

    Without `on_break`, a broken pipeline fails every request. With it, they wait for `relink` or `fail`.
    """

    def __init__(
        self,
        plan: Plan,
        first_stage: Sender,
        last_stage: Receiver,
        experts: ExpertCache | None,
        on_break: Callable[[str], None] | None = None,
        draft: DraftModel | None = None,
    ) -> None:
        self.failure: PipelineError | None = None  # once set, no request can be served
        self.failed: Future[None] = Future()  # done once that is set
        self.outage: str | None = None  # why requests are waiting for new links
        self.experts: ExpertCache | None = None  # for its figures only
        self.epoch = 0
        self._on_break = on_break
        self._drafter = Drafter(draft, self._take_drafts) if draft else None
        self._dispatcher = Dispatcher(plan, self._drafter)
        self._watchers: list[Callable[[BatchTiming], None]] = []
        self._cancelled: deque[RequestState] = deque()
        self._helpers = ThreadPoolExecutor(_HELPER_THREADS, "pipe-helper")
        self._lock, self._delivering = threading.Lock(), threading.Lock()
        self._threads: list[threading.Thread] = []
        with self._lock:
            self._link(first_stage, last_stage, experts)

    @property
    def plan(self) -> Plan:
        return self._dispatcher.plan

    @property
    def busy_seconds(self) -> list[float]:
        return self._dispatcher.busy_seconds

    def submit(
        self,
        request: Request,
        listener: Listener,
        on_prefill: OnPrefill | None = None,
        on_progress: OnProgress | None = None,
    ) -> Callable[[], None]:
        """Queues a request, and returns a function that cancels it.

        The listener gets each token up to one with a `finish`, or else an error. It and the others are
        called in order on the coordinator's threads, never within this call, and must not block.
        """
        plan = self.plan
        request.check(plan.context, plan.vocab_size)
        state = RequestState(request, listener, on_prefill, on_progress)
        with self._lock:
            if self.failure:
                raise PipelineError(str(self.failure))
            if self.plan is not plan:
                request.check(self.plan.context, plan.vocab_size)
            self._dispatcher.add(state)
            self._feed()
            if self._dispatcher.outbox:  # that its prompt has started
                self._helpers.submit(self._deliver)
        return partial(self._cancel, state)

    def generate(self, request: Request, on_prefill: OnPrefill | None = None) -> Generator[Token, None, None]:
        """Yields a request's tokens. It is submitted at the first step, and cancelled on closing."""
        events: queue.SimpleQueue[Event | Prefill] = queue.SimpleQueue()
        cancel = self.submit(request, events.put, events.put)
        try:
            while True:
                event = events.get()
                if isinstance(event, PipelineError):
                    raise event
                if isinstance(event, Prefill):
                    if on_prefill:
                        on_prefill(event)
                    if request.max_tokens == 0:
                        return
                else:
                    yield event
                    if event.finish:
                        return
        finally:
            cancel()

    def stats(self) -> Stats:
        with self._lock:
            return self._dispatcher.stats()

    def longest_request(self) -> int:
        """Returns the most tokens that an open request has so far, or 0 if there is none."""
        with self._lock:
            return max((len(state.tokens) for state in self._dispatcher.states), default=0)

    def watch(self, callback: Callable[[BatchTiming], None]) -> Callable[[], None]:
        """Reports each micro-batch that returns, before its tokens. Returns a function to end that."""
        with self._lock:
            self._watchers.append(callback)
        return partial(self._unwatch, callback)

    def fix_micro_batches(self, count: int | None) -> None:
        """Shares decodes out over so many, or as many as the links hold. None follows the measured times."""
        with self._lock:
            self._dispatcher.fix_micro_batches(count)

    def interrupt(self, cause: str) -> None:
        """Treats the pipeline as broken. Only the first cause of an outage is kept."""
        self._break(self.epoch, cause)

    def acquit(self) -> None:
        """Clears the open requests of the blame for a break that no request can have caused."""
        with self._lock:
            self._dispatcher.acquit()

    def relink(
        self, plan: Plan, first_stage: Sender, last_stage: Receiver, experts: ExpertCache | None
    ) -> None:
        """Carries on with stages that hold no state, by replaying each request's tokens."""
        with self._lock:
            if self.failure:
                first_stage.close()
                last_stage.close()
                return
            self._hang_up()
            self.epoch += 1
            self.outage = None
            self._dispatcher.replay(plan)
            self._link(first_stage, last_stage, experts)
            self._feed()
        self._deliver()

    def fail(self, cause: str) -> None:
        """Ends all requests with an error, and hangs up on the stages. Only the first cause is kept."""
        with self._lock:
            if self.failure:
                return
            self.failure = PipelineError(cause)
            self._hang_up()
            self._dispatcher.end_all(cause)
        self._helpers.shutdown(wait=False, cancel_futures=True)
        if self._drafter:
            self._drafter.stop()
        self._deliver()
        self.failed.set_result(None)

    def close(self) -> None:
        deadline = time.monotonic() + MOST_SAVING_SECONDS
        try:
            while self._links and self._dispatcher.is_saving and time.monotonic() < deadline:
                time.sleep(_SAVING_POLL_SECONDS)
        finally:
            self.fail("the pipeline was closed")
        for thread in (*self._threads, *([self._drafter.thread] if self._drafter else ())):
            if thread is not threading.current_thread():
                thread.join()
        self.experts = None  # the cache's memory must not last as long as some answer is kept

    def _link(self, first_stage: Sender, last_stage: Receiver, experts: ExpertCache | None) -> None:
        self.experts = experts
        self._links: tuple[Sender, Receiver] | None = first_stage, last_stage
        thread = threading.Thread(
            target=self._listen, args=(self.epoch, last_stage), name="pipe-coordinator", daemon=True
        )
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _hang_up(self) -> None:
        for end in self._links or ():
            end.close()
        self._links = None

    def _break(self, epoch: int, cause: str) -> None:
        if not self._on_break:
            if epoch == self.epoch:
                self.fail(cause)
            return
        with self._lock:
            if not self._links or epoch != self.epoch:
                return
            self.outage = cause
            self._hang_up()
            self._dispatcher.lose_state(cause)
        self._deliver()
        self._on_break(cause)

    def _cancel(self, state: RequestState) -> None:
        """Ends a request without waiting: the garbage collector may call this while the lock is held."""
        if state not in self._dispatcher.states:
            return
        self._cancelled.append(state)
        if self._lock.acquire(blocking=False):  # or else the next to feed the pipeline ends it
            try:
                self._feed()
            finally:
                self._lock.release()

    def _unwatch(self, callback: Callable[[BatchTiming], None]) -> None:
        with self._lock, suppress(ValueError):
            self._watchers.remove(callback)

    def _feed(self) -> None:
        """Starts the masks that are due and sends the micro-batches that can go. The lock must be held."""
        while self._dispatcher.masks_due:
            self._helpers.submit(self._advance_constraint, *self._dispatcher.masks_due.popleft())
        while self._cancelled:
            self._dispatcher.end(self._cancelled.popleft())
        if self._links:
            for batch in self._dispatcher.micro_batches():
                with suppress(LinkClosed):  # word of who died is on its way from the last stage
                    send(self._links[0], batch)

    def _listen(self, epoch: int, last_stage: Receiver) -> None:
        """Takes results until the last stage reports a failure or dies."""
        with self._failing_on_error():
            try:
                while isinstance(message := receive(last_stage), (BatchResult, BatchSkipped, BatchFailed)):
                    with self._lock:
                        if not self._links or epoch != self.epoch:
                            return
                        self._dispatcher.absorb(message, self._watchers)
                        self._feed()  # before any listener runs, so that the stages are not kept waiting
                    self._deliver()
                if not isinstance(message, PipelineFailed):
                    raise unexpected(message)
                cause = message.cause
            except MalformedMessage as error:
                cause = f"the coordinator got a malformed message: {error}"
            except LinkClosed:
                cause = f"{self.plan.stage_name(len(self.plan.stages) - 1)} died"
            self._break(epoch, cause)

    @contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        """Fails all requests if the body raises, as they would otherwise wait for its thread for ever."""
        try:
            yield
        except Exception as error:
            self.fail(f"the coordinator failed: {type(error).__name__}: {error}")
            raise

    def _take_drafts(self) -> None:
        with self._failing_on_error(), self._lock:
            self._feed()

    def _advance_constraint(self, state: RequestState, token: Token | None) -> None:
        assert state.masks
        try:
            mask = state.masks.advance(token.id) if token else state.masks.first()
            outcome = partial(self._dispatcher.resume, state, token, mask)
        except BaseException as error:  # a panic in native code is not an Exception
            outcome = partial(self._dispatcher.refuse, state, error)
        with self._failing_on_error(), self._lock:
            outcome()
            self._feed()
        self._deliver()

    def _deliver(self) -> None:
        """Calls the listeners in order. One thread at a time does so, and the others need not wait."""
        outbox = self._dispatcher.outbox
        while outbox and self._delivering.acquire(blocking=False):
            try:
                if outbox:
                    outbox.popleft()()
            except Exception:  # one client's fault must not stop the others
                logging.getLogger("pipe").exception("a request's listener failed")
            finally:
                self._delivering.release()
