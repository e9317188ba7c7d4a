"""This implements `Driver` for a real GPU, with CUDA's driver API."""

import struct
import threading
from bisect import bisect_right, insort
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from pipe.backends.cuda.device.driver import (
    SLOT_BYTES,
    Argument,
    Buffer,
    DriverError,
    Event,
    Extent,
    Graph,
    HostMemory,
    Identity,
    Kernel,
    PinError,
    Source,
    Stream,
    host_address,
    matmul_operands,
    slot_format,
    slot_values,
)
from pipe.backends.cuda.device.nvidia.calls import SUCCESS, call, failure, keep_context, set_context
from pipe.backends.cuda.device.nvidia.compiler import architecture_for, compile_source
from pipe.backends.cuda.device.nvidia.cublas import CublasHandle, load_cublas
from pipe.backends.cuda.device.nvidia.registration import Registration, register, release
from pipe.backends.watchdog import unwatched
from pipe.native.loader import load_kernels

MOST_ARGUMENTS = 64
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY
_OLDEST_CUDA = 12000


class NvidiaDriver:
    """This driver works in the GPU's primary context, which torch shares and which lasts as the process does.

    It never waits for the whole context, as that would break a capture by another stage of this process.
    """

    def __init__(self, index: int, identity: Identity) -> None:
        self.identity = identity
        self._context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index))
        self._lock = threading.RLock()
        self._allocations: set[int] = set()
        self._pins: dict[int, Registration] = {}
        self._pin_starts: list[int] = []  # in order, since an expert cache is pinned in hundreds of pieces
        self._streams: list[Stream] = []
        self._cublas_handles: dict[Stream, CublasHandle] = {}
        self._made: list[tuple[Callable[..., Any], Any]] = []  # each with what destroys it
        self._capturing = False
        # A launch copies its arguments at once, so one set of slots serves all.
        self._slots = np.zeros(MOST_ARGUMENTS, np.uint64)
        self._slot_addresses = host_address(self._slots) + SLOT_BYTES * np.arange(MOST_ARGUMENTS)
        self._parameters = host_address(self._slot_addresses)

    def free_bytes(self) -> int:
        return self._call(cu.cuMemGetInfo)

    def allocate(self, size: int) -> Buffer:
        address = int(self._call(cu.cuMemAlloc, max(size, 1)))
        self._allocations.add(address)
        return Buffer(address, size)

    def free(self, buffer: Buffer) -> None:
        self._await_all()
        self._call(cu.cuMemFree, buffer.address)
        self._allocations.discard(buffer.address)

    def pin(self, memory: HostMemory) -> None:
        with self._lock:
            set_context(self._context)
            if self._registration(start := host_address(memory), memory.nbytes):
                return
            if start in self._pins:
                raise PinError("a part of it is pinned already")
            self._pins[start] = register(memory, self._context)
            insort(self._pin_starts, start)

    def unpin(self, memory: HostMemory) -> None:
        with self._lock:
            self._await_all()
            if registration := self._pins.pop(start := host_address(memory), None):
                self._pin_starts.remove(start)
                release(registration)

    def map(self, memory: HostMemory) -> Buffer:
        with self._lock:
            if not (pinned := self._registration(start := host_address(memory), memory.nbytes)):
                raise PinError("only pinned memory can be mapped")
            try:  # the GPU's address need not be the CPU's
                mapped = int(self._call(cu.cuMemHostGetDevicePointer, pinned.start, 0))
            except (DriverError, MemoryError) as error:
                raise PinError(str(error)) from None
            return Buffer(mapped + start - pinned.start, memory.nbytes)

    def new_stream(self) -> Stream:
        stream = self._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self._streams.append(Stream(int(stream)))
        return Stream(self._own(stream, cu.cuStreamDestroy))

    def new_event(self) -> Event:
        event = self._call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        return Event(self._own(event, cu.cuEventDestroy))

    def record(self, stream: Stream, event: Event) -> None:
        self._queue(cu.cuEventRecord, event, stream)

    def wait(self, stream: Stream, event: Event) -> None:
        self._queue(cu.cuStreamWaitEvent, stream, event, 0)

    def wait_for_flag(self, stream: Stream, flag: Buffer) -> None:
        at_least = cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ.value
        self._queue(cu.cuStreamWaitValue32, stream, flag.part(0, 4).address, 1, at_least)

    def is_done(self, event: Event) -> bool:
        """Returns whether the event is done. A failure counts as done, so that the wait reports it."""
        keep_context(self._context)
        return cu.cuEventQuery(event)[0] != _NOT_READY

    def await_event(self, event: Event) -> None:
        self._queue(cu.cuEventSynchronize, event)

    def await_event_unless(self, event: Event, descriptors: Sequence[int]) -> bool:
        keep_context(self._context)
        spin, query = _native_wait()
        status = spin(query, event, _NOT_READY.value, descriptors)
        if status not in (SUCCESS, _NOT_READY):
            raise failure("cuEventQuery", cu.CUresult(status))
        return status == SUCCESS

    def await_stream(self, stream: Stream) -> None:
        self._queue(cu.cuStreamSynchronize, stream)

    def upload(self, stream: Stream, target: Buffer, source: HostMemory) -> None:
        host, size = host_address(source), source.nbytes
        self._transfer(stream, host, size, cu.cuMemcpyHtoDAsync, target.start_of(size), host)

    def download(self, stream: Stream, target: HostMemory, source: Buffer) -> None:
        if not target.flags.writeable:
            raise DriverError("a download needs memory that can be written")
        host, size = host_address(target), target.nbytes
        self._transfer(stream, host, size, cu.cuMemcpyDtoHAsync, host, source.start_of(size))

    def copy(self, stream: Stream, target: Buffer, source: Buffer) -> None:
        if size := target.part(0, source.size).size:
            self._queue(cu.cuMemcpyDtoDAsync, target.address, source.address, size, stream)

    def zero(self, stream: Stream, target: Buffer) -> None:
        if target.size:
            self._queue(cu.cuMemsetD8Async, target.address, 0, target.size, stream)

    def load(self, source: Source) -> Mapping[str, Kernel]:
        with unwatched():
            compiled = compile_source(source, architecture_for(self.identity.capability))
        image = np.frombuffer(compiled.cubin, np.uint8).copy()  # aligned, and alive during the call
        module = self._own(self._call(cu.cuModuleLoadData, host_address(image)), cu.cuModuleUnload)
        return {
            name: Kernel(int(self._call(cu.cuModuleGetFunction, module, symbol.encode())))
            for name, symbol in compiled.symbols.items()
        }

    def launch(
        self,
        stream: Stream,
        kernel: Kernel,
        grid: Extent,
        block: Extent,
        arguments: Sequence[Argument],
        shared_bytes: int = 0,
    ) -> None:
        with self._lock:
            struct.pack_into(slot_format(arguments), self._slots.data, 0, *slot_values(arguments))
            self._queue(cu.cuLaunchKernel, kernel, *grid, *block, shared_bytes, stream, self._parameters, 0)

    def matmul(self, stream: Stream, out: Buffer, x: Buffer, weights: Buffer, shape: Extent) -> None:
        with self._lock:
            if stream not in self._cublas_handles:
                with unwatched():  # a cold disk takes its time
                    load_cublas()
                set_context(self._context)
                self._cublas_handles[stream] = CublasHandle(stream)
            keep_context(self._context)
            self._cublas_handles[stream].multiply(*matmul_operands(out, x, weights, shape), shape)

    def capture(self, stream: Stream, enqueue: Callable[[], None]) -> Graph:
        with self._lock:
            self._call(
                cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            )
            self._capturing = True
            try:
                enqueue()
            except BaseException:
                with suppress(DriverError):  # the capture is void, but the stream is usable again
                    self._call(cu.cuGraphDestroy, self._call(cu.cuStreamEndCapture, stream))
                raise
            finally:
                self._capturing = False
            graph = self._call(cu.cuStreamEndCapture, stream)
            try:
                return Graph(self._own(self._call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy))
            finally:
                cu.cuGraphDestroy(graph)

    def replay(self, stream: Stream, graph: Graph) -> None:
        self._queue(cu.cuGraphLaunch, graph, stream)

    def close(self) -> None:
        """Releases all that it holds. It ignores failures, since every call repeats a kernel's fault."""
        with self._lock:
            with suppress(DriverError):
                set_context(self._context)
            while self._streams:
                cu.cuStreamSynchronize(self._streams.pop())
            while self._cublas_handles:
                self._cublas_handles.popitem()[1].close()
            while self._made:
                destroy, handle = self._made.pop()
                destroy(handle)
            while self._allocations:
                cu.cuMemFree(self._allocations.pop())
            while self._pins:
                release(self._pins.pop(self._pin_starts.pop()))

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        set_context(self._context)
        return call(function, *arguments)

    def _queue(self, function: Callable[..., Any], *arguments: object) -> None:
        """Makes a frequent call. Those all name a stream or an event, so `keep_context` is enough."""
        keep_context(self._context)
        call(function, *arguments)

    def _registration(self, start: int, size: int) -> Registration | None:
        """Returns the pinned range that holds all of these bytes, if there is one."""
        before = bisect_right(self._pin_starts, start)
        nearest = self._pins[self._pin_starts[before - 1]] if before else None
        return nearest if nearest and nearest.covers(start, size) else None

    def _own(self, handle: Any, destroy: Callable[..., Any]) -> int:
        self._made.append((destroy, handle))
        return int(handle)

    def _await_all(self) -> None:
        with self._lock:
            for stream in self._streams:
                self.await_stream(stream)

    def _transfer(
        self, stream: Stream, host: int, size: int, function: Callable[..., Any], target: int, source: int
    ) -> None:
        if not size:
            return
        with self._lock:
            pinned = self._registration(host, size)
            if self._capturing and not pinned:
                raise DriverError("a copy of unpinned memory is not allowed during a capture")
            self._queue(function, target, source, size, stream)
        if not pinned:  # nothing keeps it alive, and some systems copy even such memory later
            self.await_stream(stream)


@cache
def _native_wait() -> tuple[Callable[[int, int, int, Sequence[int]], int], int]:
    """Returns the loop that polls without the GIL, and the address of the function for it to call."""
    query = call(cu.cuGetProcAddress, b"cuEventQuery", _OLDEST_CUDA, 0)
    return load_kernels().spin_while_not_ready, int(query)
