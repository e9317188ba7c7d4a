"""A GPU for tests. It is stricter than a real one, and takes every liberty that a real one may."""

import random
import select
import struct
import threading
from collections import Counter
from functools import wraps
from math import prod

import numpy as np

from pipe.backends.cuda.device.driver import (
    Buffer,
    DriverError,
    Identity,
    PinError,
    host_address,
    matmul_operands,
    slot_format,
    slot_values,
)
from pipe.backends.watchdog import unwatched
from tests.support.emulator.build import kernel_library
from tests.support.emulator.memory import GpuMemory
from tests.support.emulator.modules import HostKernel, Ranges, open_module
from tests.support.emulator.streams import Flag, LazyStream, interleave

TURING = Identity("Emulated GPU", "GPU-00000000-0000-0000-0000-000000000000", (7, 5), 4, 1 << 30, 13000)
LARGEST_GRID = (2**31 - 1, 65535, 65535)
LARGEST_BLOCK = (1024, 1024, 64)
MOST_THREADS = 1024
MOST_SHARED_BYTES = 48 << 10
FLAG_POLL_SECONDS = 0.0002
NOT_SUPPORTED = "cuStreamWaitValue32 failed: CUDA_ERROR_NOT_SUPPORTED"


def call(capturable=False):
    """One thread at a time. A fault in a kernel fails every later call, as it does in a real context."""

    def decorate(method):
        @wraps(method)
        def guarded(self, *arguments, **named):
            with self._lock:
                if self._failure:
                    raise DriverError(self._failure)
                if self._captured and not capturable:
                    raise DriverError(f"{method.__name__} is not allowed during a capture")
                self.calls[method.__name__] += 1
                return method(self, *arguments, **named)

        return guarded

    return decorate


class EmulatedDriver:
    """`edit(file name, text)` gives the text to compile instead. `seed` orders threads and streams.

    It pins at most `pin_limit` bytes in all. Without `has_flags` it refuses to wait for one, as under WSL2.
    """

    def __init__(
        self, total_bytes=None, *, identity=TURING, pin_limit=None, seed=0, edit=None, has_flags=True
    ):
        self.identity = identity._replace(total_bytes=total_bytes or identity.total_bytes)
        self.pin_limit, self.edit, self.has_flags = pin_limit, edit, has_flags
        self.calls = Counter()  # by method
        self.kernels_run = Counter()  # by name
        self.memory = GpuMemory(self.identity.total_bytes)
        self.pinned = {}  # by address
        self._random = random.Random(seed)
        self._lock = threading.Condition()
        self._streams, self._events, self._kernels, self._graphs = {}, {}, {}, {}
        self._handles = 0
        self._captured = None  # the stream and its steps
        self._failure = None

    @call(capturable=True)
    def free_bytes(self):
        return self.memory.free_bytes

    @call()
    def allocate(self, size):
        return self.memory.allocate(size)

    @call()
    def free(self, buffer):
        self._await_all()
        self.memory.free(buffer)

    @call()
    def pin(self, memory):
        if not (memory.nbytes and memory.flags.writeable):
            raise PinError("CUDA_ERROR_INVALID_VALUE")
        if shared := self._pinned_bytes(memory):
            if shared < memory.nbytes:
                raise PinError("CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED")
            return
        total = memory.nbytes + sum(each.nbytes for each in self.pinned.values())
        if self.pin_limit is not None and total > self.pin_limit:
            raise PinError("CUDA_ERROR_OUT_OF_MEMORY")
        self.pinned[host_address(memory)] = memory

    @call()
    def unpin(self, memory):
        self._await_all()
        if (pinned := self.pinned.pop(host_address(memory), None)) is not None:
            self.memory.unmap(host_address(pinned), pinned.nbytes)

    @call()
    def map(self, memory):
        if self._pinned_bytes(memory) < max(memory.nbytes, 1):
            raise PinError("only pinned memory can be mapped")
        self.memory.mapped.add(buffer := Buffer(host_address(memory), memory.nbytes))
        return buffer

    @call()
    def new_stream(self):
        return self._keep(self._streams, LazyStream())

    @call(capturable=True)
    def new_event(self):
        return self._keep(self._events, None)

    @call()
    def record(self, stream, event):
        self._find(self._events, event)
        self._events[event] = self._find(self._streams, stream).mark()

    @call()
    def wait(self, stream, event):
        if mark := self._find(self._events, event):
            self._enqueue(stream, mark)

    @call(capturable=True)
    def wait_for_flag(self, stream, flag):
        if not self.has_flags:
            raise DriverError(NOT_SUPPORTED)
        self._enqueue(stream, Flag(self.memory.flag(flag)))

    @call()
    def is_done(self, event):
        """The seed decides whether the GPU has got that far."""
        if (mark := self._find(self._events, event)) and self._random.random() < 0.5:
            self._reach(mark, gives_up=lambda is_held: is_held)
        return not mark or mark.is_reached

    @call()
    def await_event(self, event):
        if mark := self._find(self._events, event):
            self._reach(mark)

    @call()
    def await_event_unless(self, event, descriptors):
        """The seed decides how far the GPU gets before a readable descriptor is noticed."""
        mark = self._find(self._events, event)
        return not mark or self._reach(
            mark, lambda is_held: (is_held or self._random.random() < 0.1) and any_readable(descriptors)
        )

    @call()
    def await_stream(self, stream):
        self._reach(self._find(self._streams, stream).mark())

    @call(capturable=True)
    def upload(self, stream, target, source):
        target = target.part(0, source.nbytes)
        self.memory.require(target)
        data = _bytes(source) if self._is_pinned(source) else _bytes(source).copy()
        self._enqueue(stream, lambda: np.copyto(self.memory.view(target), data))

    @call(capturable=True)
    def download(self, stream, target, source):
        source = source.part(0, target.nbytes)
        self.memory.require(source)
        self._is_pinned(target)
        self._enqueue(stream, lambda: np.copyto(_bytes(target), self.memory.view(source)))

    @call(capturable=True)
    def copy(self, stream, target, source):
        target = target.part(0, source.size)
        if abs(target.address - source.address) < source.size:
            raise DriverError(f"a copy from {source} to {target} overlaps itself")
        self._enqueue(stream, lambda: np.copyto(self.memory.view(target), self.memory.view(source)))

    @call(capturable=True)
    def zero(self, stream, target):
        self._enqueue(stream, lambda: self.memory.view(target).fill(0))

    @call()
    def load(self, source):
        with unwatched():
            return {kernel.name: self._keep(self._kernels, kernel) for kernel in self.host_kernels(source)}

    def host_kernels(self, source):
        module = open_module(kernel_library(source, self.edit), len(source.kernels))
        return [HostKernel(name, module, index) for index, name in enumerate(source.kernels)]

    @call(capturable=True)
    def launch(self, stream, kernel, grid, block, arguments, shared_bytes=0):
        host_kernel = self._find(self._kernels, kernel)
        _require_limits(host_kernel.name, grid, block, shared_bytes)
        layout = slot_format(arguments)
        if (given := layout[1:].replace("4x", "")) != host_kernel.signature:
            raise DriverError(
                f"{host_kernel.name} takes the arguments {host_kernel.signature}, not {given} "
                "(Q: pointer, i: int, f: float, q: long long)"
            )
        slots = struct.pack(layout, *slot_values(arguments))
        buffers = sorted((each for each in arguments if isinstance(each, Buffer)), key=lambda each: each.size)
        ranges = Ranges((each.address, each.size) for each in buffers)
        grid, block = tuple(grid), tuple(block)

        def run():
            for buffer in buffers:
                self.memory.require(buffer)
            self.kernels_run[host_kernel.name] += 1
            seed = self._random.getrandbits(64)
            host_kernel.run(grid, block, slots, shared_bytes, seed, ranges, self.memory.ranges())

        self._enqueue(stream, run)

    @call()
    def matmul(self, stream, out, x, weights, shape):
        m, n, k = shape
        out, x, weights = matmul_operands(out, x, weights, shape)

        def run():
            left = self.memory.view(x, np.float16).reshape(m, k).astype(np.float32)
            right = self.memory.view(weights, np.float16).reshape(n, k).astype(np.float32)
            with np.errstate(all="ignore"):
                np.matmul(left, right.T, out=self.memory.view(out, np.float32).reshape(m, n))

        self._enqueue(stream, run)

    @call()
    def capture(self, stream, enqueue):
        self._find(self._streams, stream)
        self._captured = stream, (steps := [])
        try:
            enqueue()
        finally:
            self._captured = None
        return self._keep(self._graphs, steps)

    @call()
    def replay(self, stream, graph):
        self._find(self._streams, stream).queue.extend(self._find(self._graphs, graph))

    def close(self):
        with self._lock:
            try:
                if not self._failure:
                    self._await_all()
            finally:
                self._failure = "the driver is closed"
                self.memory = GpuMemory(self.identity.total_bytes)
                for kept in (self.pinned, self._streams, self._events, self._graphs):
                    kept.clear()

    def signature(self, kernel):
        return self._find(self._kernels, kernel).signature

    def _keep(self, table, thing):
        self._handles += 1
        table[self._handles] = thing
        return self._handles

    def _find(self, table, handle):
        if handle not in table:
            raise DriverError(f"{handle!r} is not a handle of the right kind")
        return table[handle]

    def _enqueue(self, stream, step):
        if not self._captured:
            self._find(self._streams, stream).queue.append(step)
        elif stream == self._captured[0]:
            self._captured[1].append(step)
        else:
            raise DriverError("work for another stream is not allowed during a capture")

    def _reach(self, mark, gives_up=lambda is_held: False):
        """Returns whether it was reached. While flags hold up all work, other threads may call."""
        try:
            for ran in interleave(mark, list(self._streams.values()), self._random):
                if gives_up(not ran):
                    break
                if not ran:
                    self._lock.wait(FLAG_POLL_SECONDS)
                    if self._failure:
                        raise DriverError(self._failure)
        except DriverError as error:
            self._failure = str(error)
            raise
        return mark.is_reached

    def _await_all(self):
        for stream in self._random.sample(list(self._streams.values()), len(self._streams)):
            self._reach(stream.mark())

    def _pinned_bytes(self, memory):
        """The most that it shares with any one pinned stretch."""
        start = host_address(memory)
        overlaps = (
            min(start + memory.nbytes, address + pinned.nbytes) - max(start, address)
            for address, pinned in self.pinned.items()
        )
        return max([0, *overlaps])

    def _is_pinned(self, memory):
        pinned = self._pinned_bytes(memory)
        if 0 < pinned < memory.nbytes:
            raise DriverError("a copy crosses the edge of pinned memory")
        if self._captured and pinned < memory.nbytes:
            raise DriverError("a copy of unpinned memory is not allowed during a capture")
        return pinned > 0


def any_readable(descriptors):
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def _bytes(memory):
    return memory.reshape(-1).view(np.uint8)


def _require_limits(name, grid, block, shared_bytes):
    sizes = zip((*grid, *block), (*LARGEST_GRID, *LARGEST_BLOCK), strict=True)
    if not all(1 <= size <= most for size, most in sizes) or prod(block) > MOST_THREADS:
        raise DriverError(f"{name}: no GPU launches a grid of {grid} with blocks of {block}")
    if not 0 <= shared_bytes <= MOST_SHARED_BYTES:
        raise DriverError(f"{name}: {shared_bytes} bytes of shared memory are too many")
