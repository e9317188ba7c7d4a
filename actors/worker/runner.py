"""A runner hosts one worker in an actor. A thread loads and serves it, and the main one sends heartbeats."""

import io
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any, NamedTuple

from actors.procfs import Process, oom_kills
from actors.protocol import Heartbeat, Progress
from pipe.backends.cpu.pooled import PooledExperts
from pipe.backends.watchdog import Watchdog
from pipe.experts.cache import ExpertCache
from pipe.planning.plan import Plan
from pipe.transport.network import Network
from pipe.worker.interleaver import Interleaver
from pipe.worker.links import LinkedPool, LinkedStage
from pipe.worker.loading import attach_cache, open_planned, start_cache
from pipe.worker.stage import check_stage

HEARTBEAT_SECONDS = 1.0
_STARTING_SECONDS = 0.1


class Role(NamedTuple):
    """A role is what a loader returns: what the actor has become."""

    result: Any  # for the supervisor: where to reach the worker, or what it found
    serve: Callable[..., object] = lambda: None
    progress: Callable[[], Progress | None] = lambda: None  # None until it is linked


class Runner:
    """This runs a loader and then its role on one thread, and reports on that thread in heartbeats."""

    def __init__(self, load: Callable[[], Role]) -> None:
        self._process = Process.of(os.getpid())
        self._thread = ThreadPoolExecutor(1, "pipe-worker")
        thread = self._thread.submit(threading.get_ident).result()
        self._clock, self._watchdog = time.pthread_getcpuclockid(thread), Watchdog(thread)
        self._printed = sys.stderr = _Printed()
        self._loading = self._thread.submit(load)
        self._serving: Future[object] | None = None
        self._linked = False

    def serve(self, *addresses: str | None) -> None:
        self._serving = self._thread.submit(self._loading.result().serve, *addresses)

    def heartbeat(self) -> Heartbeat:
        """Returns the worker's state. Raises if loading failed, once all that it printed has been given.

        It waits first. That holds the main thread, on which Ray would otherwise take the GIL every 10 ms.
        """
        work: Future[Any] = self._serving or self._loading
        if work.done():
            time.sleep(_STARTING_SECONDS)
        wait([work], HEARTBEAT_SECONDS if self._linked else _STARTING_SECONDS)
        loaded, ended = self._loading.done(), self._why_it_ended()
        printed = self._printed.take()  # after those, so that last words come no later than the end
        failed = loaded and self._loading.exception()
        role = self._loading.result() if loaded and not (failed and printed) else Role(None)
        progress = role.progress() if self._serving else None
        self._linked = progress is not None
        return Heartbeat(
            self._process,
            printed,
            None if self._serving else role.result,
            progress,
            time.clock_gettime(self._clock),
            oom_kills(),
            ended,
            self._watchdog.trouble(),
        )

    def _why_it_ended(self) -> str | None:
        if not (self._serving and self._serving.done()):
            return None
        error = self._serving.exception()
        return "" if error is None else str(error) or type(error).__name__


class _Printed(io.TextIOBase):
    def __init__(self) -> None:
        self._pieces: queue.SimpleQueue[str] = queue.SimpleQueue()

    def write(self, text: str) -> int:
        self._pieces.put(text)
        return len(text)

    def take(self) -> str:
        return "".join(self._pieces.get() for _ in range(self._pieces.qsize()))


def check_kernels(plan: Plan, index: int) -> Role:
    """Checks a stage's GPU kernels, before its actor loads the stage."""
    check_stage(plan, index, open_planned(plan, host=plan.stages[index].host))
    return Role(True)


def load_stage(plan: Plan, index: int, network: Network, cache_address: str) -> Role:
    host = plan.stages[index].host
    model = open_planned(plan, host=host)
    cache = attach_cache(plan, model, cache_address, host)
    linked = LinkedStage(plan, index, model, cache, network)

    def serve(*addresses: Any) -> None:
        with closing(linked.stage):
            linked.serve(*addresses)

    return Role(linked.address, serve, lambda: _progress(linked.stage.interleaver, cache))


def load_pool(plan: Plan, host: int, cache_address: str) -> Role:
    model = open_planned(plan, host=host)
    cache = attach_cache(plan, model, cache_address, host)
    assert cache
    linked = LinkedPool(plan, host, model, cache)
    return Role(linked.addresses, linked.serve, lambda: _progress(linked.pool, cache))


def load_cache(plan: Plan, host: int) -> Role:
    """Starts a host's expert cache. Its readers are threads of their own, and it ends by being killed."""
    owner = start_cache(plan, open_planned(plan, host=host), shared=True, host=host)
    return Role(
        owner.address, threading.Event().wait, lambda: Progress(0, False, owner.cache.stats().bytes_read)
    )


def _progress(worker: Interleaver | PooledExperts | None, cache: ExpertCache | None) -> Progress | None:
    if worker is None:
        return None
    return Progress(worker.turns, worker.computing, cache.stats().bytes_read if cache else 0)
