"""A clock for a dry GPU's streams. The times of its kernels and copies are simulated.

The GPU has three engines: one computes, one uploads and one downloads. Of all streams' next steps, each takes
the one that can start first. A wait lasts until its work would be done, and so does a call that finds the
queue full. The pool is the real one: a kernel's request reaches it when that kernel would end, and the stream
goes on once the reply is seen. The clock runs only within calls, so a request may be late but never early.
"""

import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count, groupby

import numpy as np

from pipe.backends.cuda import costs
from tests.support.emulator.driver import any_readable
from tests.support.emulator.dry import STEERING_KERNELS, view
from tests.support.emulator.kernel_work import Work, cublas_work, kernel_work, varies

COMPUTE, UPLOAD, DOWNLOAD = "kernels", "PCIe uploads", "PCIe downloads"
QUEUE_DEPTH = 1024
FLAG_SECONDS = 10e-6  # assumed: the request, the flag and the reply each cross PCIe
SPIN_SECONDS = 3e-4  # at the end of a wait. NVIDIA's driver spins too, and a sleep would overshoot


class WallTime:
    """On it, the host's work and the pool's take the time that they really do."""

    now = staticmethod(time.monotonic)

    def sleep_until(self, moment, descriptors=()):
        while (left := moment - time.monotonic()) > 0 and not any_readable(descriptors):
            if left > SPIN_SECONDS:
                time.sleep(min(left - SPIN_SECONDS, SPIN_SECONDS if descriptors else left))

    def between_polls(self):
        os.sched_yield()  # as the real wait does, since the pool may need this core


@dataclass(slots=True, eq=False)
class Step:
    """A step works on an engine, writes to mapped memory, or waits for another step or a flag."""

    engine: str | None = None
    seconds: float = 0
    run: Callable | None = None  # takes the effect on the dry GPU; returns the seconds and any `write`
    write: Callable | None = None
    after: "Step | None" = None
    flag: np.ndarray | None = None
    queued: float = 0
    number: int = 0
    end: float = math.inf  # until it is scheduled


@dataclass(eq=False)
class Stream:
    steps: deque = field(default_factory=deque)  # that are not scheduled yet
    last: Step = field(default_factory=lambda: Step(end=0))
    free: float = 0
    replied: float = 0  # the earliest that the pool may answer its latest request


class ClockedDriver:
    """This wraps a dry driver. `on_wait(spans)` may take spans away during each wait.

    The pool takes at least `seconds_per_miss` for each use of an expert. Virtual time needs that.
    """

    def __init__(self, dry, rates, arithmetic, clock=None, on_wait=lambda spans: None, seconds_per_miss=0):
        self._dry, self._rates, self._time, self._on_wait = dry, rates, clock or WallTime(), on_wait
        self._operation_rates = {
            "cublas": arithmetic.matmul_flops,
            "matmul": costs.MATMUL_SHARE * arithmetic.matmul_flops,
            "flash": costs.FLASH_SHARE * arithmetic.matmul_flops,
            "dots": costs.DOT_SHARE * arithmetic.dot_ops,
            "floats": costs.ATTENTION_SHARE * arithmetic.float_flops,
        }
        self.spans = defaultdict(list)  # for each engine, when it began and stopped working
        self.late_seconds = 0  # in all, by which writes to mapped memory came after their time
        self.pool_requests = 0  # that kernels made
        self._seconds_per_miss, self._pool_free = seconds_per_miss, 0
        self._free = defaultdict(float)  # when each engine is through
        self._streams, self._events, self._graphs = defaultdict(Stream), {}, {}
        self._queue = deque()  # the last step of each call in the launch queue
        self._next_start = 0  # of the steps that are not scheduled yet
        self._captured, self._numbers, self._lock = None, count(), threading.RLock()

    def __getattr__(self, name):
        return getattr(self._dry, name)

    def free(self, buffer):
        self._await_all()
        self._dry.free(buffer)

    def unpin(self, memory):
        self._await_all()
        self._dry.unpin(memory)

    def record(self, stream, event):
        with self._lock:
            self._events[event] = self._streams[stream].last

    def wait(self, stream, event):
        if event in self._events:
            self._enqueue(stream, Step(after=self._events[event]))

    def wait_for_flag(self, stream, flag):
        self._dry.wait_for_flag(stream, flag)
        self._enqueue(stream, Step(flag=view(flag, np.uint32)))

    def is_done(self, event):
        self._schedule(now := self._time.now())
        return event not in self._events or self._events[event].end <= now

    def await_event(self, event):
        self.await_event_unless(event, ())

    def await_event_unless(self, event, descriptors):
        return event not in self._events or self._await(self._events[event], descriptors)

    def await_stream(self, stream):
        with self._lock:
            last = self._streams[stream].last
        self._await(last)

    def upload(self, stream, target, source):
        self._transfer(stream, UPLOAD, source, partial(self._dry.upload, stream, target, source))

    def download(self, stream, target, source):
        self._transfer(stream, DOWNLOAD, target, partial(self._dry.download, stream, target, source))

    def copy(self, stream, target, source):
        self._enqueue(stream, Step(COMPUTE, self._seconds(Work(2 * source.size))))

    def zero(self, stream, target):
        seconds = self._seconds(Work(target.size))
        self._enqueue(stream, Step(COMPUTE, run=lambda: (seconds, self._dry.zero(stream, target))))

    def launch(self, stream, kernel, grid, block, arguments, shared_bytes=0):
        call = kernel, grid, block, tuple(arguments)

        def run():
            return self._seconds(kernel_work(*call)), self._dry.launch(stream, *call)

        if kernel in STEERING_KERNELS or varies(kernel, arguments):
            self._enqueue(stream, Step(COMPUTE, run=run))
        else:
            self._enqueue(stream, Step(COMPUTE, run()[0]))

    def matmul(self, stream, out, x, weights, shape):
        self._enqueue(stream, Step(COMPUTE, self._seconds(cublas_work(shape))))

    def capture(self, stream, enqueue):
        with self._lock:
            self._captured = captured = []
            try:
                enqueue()
            finally:
                self._captured = None
            steps = self._graphs[graph := self._dry.new_event()] = []
        # Kernels whose time is known become one step, since the clock's own time counts as the host's.
        for is_known, group in groupby(captured, lambda step: step.engine == COMPUTE and not step.run):
            run = list(group)
            steps += [Step(COMPUTE, sum(step.seconds for step in run))] if is_known else run
        return graph

    def replay(self, stream, graph):
        steps = self._graphs[graph]
        self._enqueue(stream, *[Step(each.engine, each.seconds, each.run, flag=each.flag) for each in steps])

    def _seconds(self, work):
        memory = work.bytes / (costs.MEMORY_SHARE * self._rates.memory_bytes_per_second)
        mapped = work.mapped_bytes / self._rates.pcie_bytes_per_second
        return costs.KERNEL_SECONDS + max(memory, mapped, work.operations / self._operation_rates[work.unit])

    def _transfer(self, stream, engine, memory, copy):
        """Like NVIDIA's, a copy of unpinned memory waits for its whole stream."""
        with self._lock:
            pinned, rates = self._dry.is_pinned(memory), self._rates
        seconds = memory.nbytes / (rates.pcie_bytes_per_second if pinned else rates.staged_bytes_per_second)
        self._enqueue(stream, Step(engine, run=lambda: (seconds, copy())))
        if not pinned:
            self.await_stream(stream)

    def _enqueue(self, handle, *steps):
        with self._lock:
            if self._captured is not None:
                self._captured += steps
                return
            oldest = self._queue.popleft() if len(self._queue) >= QUEUE_DEPTH else None
        if oldest and oldest.end > self._time.now():
            self._await(oldest)
        with self._lock:
            stream, now, number = self._streams[handle], self._time.now(), next(self._numbers)
            for step in steps:
                step.queued, step.number, stream.last = now, number, step
            is_next = not stream.steps
            stream.steps += steps
            self._queue.append(stream.last)
            if is_next or now >= self._next_start:
                self._schedule(now)

    def _await_all(self):
        for stream in list(self._streams):
            self.await_stream(stream)

    def _await(self, step, descriptors=()):
        while True:
            write, is_held = self._schedule(now := self._time.now(), step)
            if step.end < math.inf:
                with self._lock:
                    self._on_wait(self.spans)
            if step.end <= now:
                return True
            if any_readable(descriptors):
                return False
            if is_held:
                self._time.between_polls()
            else:
                self._time.sleep_until(min(write, step.end), descriptors)

    def _schedule(self, now, awaited=None):
        """Schedules the steps that start by now, or, if no flag is down, before the awaited one ends.

        Returns when the next write to mapped memory is due, and whether a flag is down.
        """
        with self._lock:
            while True:
                first, earliest, is_held = None, (math.inf, 0), False
                for stream in self._streams.values():
                    if not stream.steps:
                        continue
                    step = stream.steps[0]
                    start = max(step.queued, stream.free, self._free[step.engine])
                    if step.after:
                        start = max(start, step.after.end)
                    if step.flag is not None and not step.flag[0]:
                        is_held = True
                        self._look_ahead(stream)
                    elif (start, step.number) < earliest:
                        first, earliest = stream, (start, step.number)
                start = earliest[0]
                self._next_start = now if is_held else start
                if first and first.steps[0].write and start > now:
                    return start, is_held
                if not first or start > (now if is_held or not awaited else max(now, awaited.end)):
                    return math.inf, is_held
                self._take_step(first, start)

    def _take_step(self, stream, start):
        step = stream.steps.popleft()
        if step.engine:
            self._evaluate(step)
            self._free[step.engine] = step.end = start + step.seconds
            spans = self.spans[step.engine]
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, step.end))
            if step.write:  # it comes back as a step of its own, which waits for the clock
                stream.free, step.engine, step.end = step.end, None, math.inf
                stream.steps.appendleft(step)
                return
        elif step.flag is not None:
            step.end = max(start, stream.replied, self._time.now()) + FLAG_SECONDS
        else:
            step.end = start
            if step.write:
                self.late_seconds += self._time.now() - start
            if step.write and (misses := step.write()):
                self.pool_requests += 1
                self._pool_free = max(start, self._pool_free) + misses * self._seconds_per_miss
                stream.replied = self._pool_free
        stream.free, step.after = step.end, None

    def _look_ahead(self, stream):
        """Does the clock's own work for the kernels up to the next request, while the pool computes."""
        steps = iter(stream.steps)
        next(steps)
        for step in steps:
            if step.engine != COMPUTE:
                return
            self._evaluate(step)
            if step.write:
                return

    def _evaluate(self, step):
        if step.run:
            (step.seconds, step.write), step.run = step.run(), None
