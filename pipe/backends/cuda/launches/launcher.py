"""This holds what the lowering of an op works with: the stream, the kernels, and where everything lies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipe.backends.cuda.device.driver import Argument, Buffer, Driver, Extent, HostMemory, Kernel, Stream
from pipe.backends.cuda.expert_tables import ExpertTables
from pipe.backends.cuda.fusion import RUN, codes_of
from pipe.backends.cuda.jit.kernel_names import WARP
from pipe.backends.cuda.jit.variants import Variant
from pipe.backends.cuda.launches.shapes import MATMUL_ROWS, on_tensor_cores, suits_cublas
from pipe.backends.cuda.launches.small_uploads import SmallUploads
from pipe.backends.cuda.memory import GpuFrame, Memory
from pipe.backends.cuda.sizes import aligned, matmul_temporaries, temporaries
from pipe.program.batch import Capacity
from pipe.program.ops import Op, Value
from pipe.units import ceil_div, round_up

THREADS, MOST_THREADS = 256, 1024


class Activations(NamedTuple):
    """These are a value's float32 rows and their optional int8 copy, as in kernels/activations.cuh."""

    floats: Buffer
    codes: Buffer | None = None
    scales: Buffer | None = None

    def with_rounded(self, room: Buffer) -> "Activations":
        count = self.floats.size // 4
        return Activations(self.floats, room.part(0, count), room.part(count, 8 * count // RUN))

    def after(self, count: int) -> "Activations":
        """Returns the activations without their first `count` values."""
        return Activations(
            self.floats.part(4 * count),
            self.codes and self.codes.part(count),
            self.scales and self.scales.part(8 * count // RUN),
        )


class Result(NamedTuple):
    """This says where a matmul's result goes. With an addend, out = addend + factor * result."""

    out: Buffer
    addend: Buffer | None = None
    factor: float = 1.0


@dataclass(frozen=True)
class Launcher:
    """A launcher queues the kernels of one micro-batch on a stream. `launcher[value]` is a value's buffer."""

    driver: Driver
    stream: Stream
    kernels: Mapping[str, Kernel]
    memory: Memory
    capacity: Capacity
    tables: ExpertTables
    uploads: SmallUploads
    number: int  # of the frame
    frame: GpuFrame
    workspace: Buffer
    rows: int  # with padding
    spans: Sequence[range]  # see batch.py
    variant: Variant
    tile_values: int  # that are expanded for cuBLAS: at most those that the workspace has room for

    @property
    def wants_codes(self) -> bool:
        """Only the plain matmuls read a value's int8 copy. The grouped matmul rounds for itself."""
        return not (self.variant.tensor_cores and self.rows >= MATMUL_ROWS)

    def on_tensor_cores(self, op: Op) -> bool:
        return self.variant.tensor_cores and on_tensor_cores(op, self.rows)

    def takes_cublas(self, op: Op) -> bool:
        return 0 < self.variant.cublas_rows <= self.rows and suits_cublas(op, self.rows)

    def launch(self, kernel: str, grid: Extent, block: Extent, *arguments: Argument, shared: int = 0) -> None:
        self.driver.launch(self.stream, self.kernels[kernel], grid, block, arguments, shared)

    def upload(self, target: Buffer, source: HostMemory) -> None:
        self.uploads.send(self.stream, self.kernels["fetch_words"], target, source)

    def for_each_cell(self, kernel: str, rows: int, columns: int, *arguments: Argument) -> None:
        threads = min(round_up(columns, WARP), THREADS)
        self.launch(kernel, (rows, ceil_div(columns, threads), 1), (threads, 1, 1), *arguments)

    def __getitem__(self, value: Value) -> Buffer:
        return self.frame.place(value, self.rows)

    def optional(self, value: Value | None) -> Buffer | None:
        return value and self[value]

    def activations(self, value: Value, rounded: bool = True) -> Activations:
        """Returns a value's buffers, with the int8 copy if the frame has one and it is wanted."""
        floats = Activations(self[value])
        is_wanted = rounded and self.wants_codes and value in self.frame.schedule.rounded
        return floats.with_rounded(self[codes_of(value)]) if is_wanted else floats

    def temporaries(self, op: Op) -> dict[str, Buffer]:
        if self.on_tensor_cores(op):
            return self.divide_workspace(matmul_temporaries(op, self.rows))
        return self.divide_workspace(temporaries(op, self.rows, self.capacity))

    def divide_workspace(self, sizes: Mapping[str, int]) -> dict[str, Buffer]:
        found, start = {}, 0
        for name, size in sizes.items():
            found[name] = self.workspace.part(start, size)
            start += aligned(size)
        return found
