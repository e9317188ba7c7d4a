"""This is the time model. Each part of a micro-batch is bound by either its reads or its arithmetic."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from pipe.backends.cuda import costs
from pipe.backends.cuda.device.discovery import Gpu
from pipe.backends.cuda.jit.kernel_names import TOKEN_TILE
from pipe.backends.cuda.launches.shapes import DECODE_ROWS, MATMUL_ROWS, MMA_TOKENS, long_bucket
from pipe.backends.cuda.sizes import USES_TO_COPY_AHEAD
from pipe.planning.cost.hit_curve import ADAPTIVE
from pipe.planning.cost.work import NO_EXPERTS, ExpertWork, Work, Workload
from pipe.units import round_up

# Assumed, for a recent desktop or server that has not been measured.
_CORE_BYTES_PER_SECOND, _DESKTOP_BYTES_PER_SECOND, _SERVER_BYTES_PER_CORE = 12e9, 45e9, 3e9
_CORE_MULTIPLY_ADDS = {"portable": (11e9, 5e9), "avx2": (100e9, 35e9), "avx512": (130e9, 50e9)}
_VNNI_MULTIPLY_ADDS = 200e9, 50e9
_CPU_SHARE = 0.85  # that a model's ops reach of a plain read's rate, and of a lone matmul's
_SECONDS_PER_OP = 4e-6
_TORCH_SLOWDOWN = 20
RING_SECONDS = 6e-5  # for a message, one way; TCP takes as long, beside the network's own time
_MAILBOX_SECONDS = 5e-6  # for a native request to the pool, and its reply
_SMALL_READ_BYTES = 16 << 10  # a scattered read of one block is assumed to take as long as so many in a row
_STREAMING_STEP = 16
_COPIES_PER_EXPERT = 3


class CpuRates(NamedTuple):
    """These are the rates of a host's RAM and cores, each per second."""

    core_bytes: float  # that one core reads
    ram_bytes: float  # that all cores read
    multiply_adds: float  # of one core, on quantized weights
    float_multiply_adds: float

    @classmethod
    def assumed(cls, cores: int, instruction_set: str) -> "CpuRates":
        ram = min(
            cores * _CORE_BYTES_PER_SECOND, max(_DESKTOP_BYTES_PER_SECOND, cores * _SERVER_BYTES_PER_CORE)
        )
        return cls(
            _CORE_BYTES_PER_SECOND, ram, *_CORE_MULTIPLY_ADDS.get(instruction_set, _VNNI_MULTIPLY_ADDS)
        )


@dataclass(frozen=True)
class Speed:
    """This is the speed of a CPU, or of the torch back end on any device."""

    bytes_per_second: float
    multiply_adds_per_second: float
    float_cost: float = 1  # of a multiply-add in floats, over one on quantized weights

    @classmethod
    def of_cpu(cls, threads: int, cores: int, rates: CpuRates) -> "Speed":
        busy = max(min(threads, cores), 1)
        memory, arithmetic = min(busy * rates.core_bytes, rates.ram_bytes), busy * rates.multiply_adds
        return cls(
            _CPU_SHARE * memory, _CPU_SHARE * arithmetic, rates.multiply_adds / rates.float_multiply_adds
        )

    def on(self, backend: str) -> "Speed":
        slowdown = _TORCH_SLOWDOWN if backend == "torch" else 1
        return Speed(
            self.bytes_per_second / slowdown, self.multiply_adds_per_second / slowdown, self.float_cost
        )

    def seconds(self, *loads: Workload) -> float:
        return sum(
            max(
                load.bytes / self.bytes_per_second,
                (load.multiply_adds + (self.float_cost - 1) * load.in_floats) / self.multiply_adds_per_second,
            )
            for load in loads
        )

    def layer_seconds(self, work: Work, rows: int, sequences: int, context: int) -> float:
        return self.seconds(*work.loads(rows, sequences, context)) + work.ops * _SECONDS_PER_OP

    def expert_seconds(self, experts: ExpertWork, rows: int, streamed: bool = False) -> float:
        return self.seconds(experts.load(rows))


@dataclass(frozen=True)
class GpuSpeed:
    """This is the speed of the cuda back end. Each kind of kernel has its own rate."""

    decode: Speed
    floats: Speed
    matmul: Speed | None  # both on tensor cores
    flash: Speed | None

    @classmethod
    def of(cls, gpu: Gpu) -> "GpuSpeed":
        def speed(operations: float) -> Speed:
            return Speed(costs.MEMORY_SHARE * gpu.memory_bytes_per_second, operations / 2)

        return cls(
            speed(costs.DOT_SHARE * gpu.dot_ops),
            speed(costs.ATTENTION_SHARE * gpu.float_flops),
            speed(costs.MATMUL_SHARE * gpu.matmul_flops) if gpu.tensor_cores else None,
            speed(costs.FLASH_SHARE * gpu.matmul_flops) if gpu.tensor_cores else None,
        )

    def on(self, backend: str) -> "GpuSpeed | Speed":
        return self if backend == "cuda" else (self.matmul or self.decode).on(backend)

    def layer_seconds(self, work: Work, rows: int, sequences: int, context: int) -> float:
        _matrices, _head, state, listed, *attention = work.loads(rows, sequences, context)
        suits_flash = rows - sequences >= DECODE_ROWS or work.has_latent_heads
        attending = self.flash if self.flash and suits_flash else self.floats
        seconds = self.floats.seconds(state, listed) + attending.seconds(*attention)
        seconds += self.dense_seconds(work.matrices, rows) + self.dense_seconds(work.head, sequences)
        return seconds + self._around_matmuls(work.calls, rows)

    def dense_seconds(self, matrices: Workload, rows: int) -> float:
        return (self._grouped(rows) or self.decode).seconds(matrices.times(1, _computed(rows)))

    def routed_seconds(self, experts: ExpertWork, rows: int) -> float:
        if matmul := self._grouped(rows):
            # Each expert's tokens are padded.
            used = experts.share_used(rows)
            tokens = rows * experts.uses_per_token / used if used else 1
            padded = max(tokens + (MMA_TOKENS - 1) / 2, MMA_TOKENS)
            return matmul.seconds(experts.load(rows).times(1, padded / tokens))
        return self.decode.seconds(experts.per_token.times(rows, rows))  # read anew for each token

    def expert_seconds(self, experts: ExpertWork, rows: int, streamed: bool = False) -> float:
        copies = _COPIES_PER_EXPERT * experts.share_used(rows) * experts.count if streamed else 0
        gpu = self.routed_seconds(experts, rows) + self._around_matmuls(experts.calls, rows)
        return max(gpu, copies * costs.COPY_SECONDS)

    def launches(self, calls: costs.DriverCalls, rows: int) -> float:
        return calls.matmul_launches if self._grouped(rows) else calls.decode_launches

    def _grouped(self, rows: int) -> Speed | None:
        return self.matmul if rows >= MATMUL_ROWS else None

    def _around_matmuls(self, calls: costs.DriverCalls, rows: int) -> float:
        activations = Workload(rows * calls.bytes_per_row if self._grouped(rows) else 0)
        return self.launches(calls, rows) * costs.KERNEL_SECONDS + self.decode.seconds(activations)


def _computed(rows: int) -> int:
    """Returns the rows that a dense matmul computes: one, or whole tiles."""
    if rows > DECODE_ROWS:
        return long_bucket(rows, 2 * rows)
    return rows if rows == 1 else round_up(rows, TOKEN_TILE)


def upload_bandwidth(gpu: Gpu, pinned_share: float) -> float:
    """Returns the bytes a second at which a GPU takes experts, of which only a share is pinned."""
    return 1 / (pinned_share / gpu.pcie_bytes_per_second + (1 - pinned_share) / gpu.staged_bytes_per_second)


class Times(NamedTuple):
    """These are the seconds for which a micro-batch keeps each resource busy."""

    device: float
    pool: float
    disk: float
    pcie: float
    overlap: float = 0  # for which the device works at the same time as one of the others

    @property
    def seconds(self) -> float:
        return self.device + self.pool + self.disk + self.pcie - self.overlap


class DividedExperts(NamedTuple):
    """This divides the work of a stage's routed experts, by who computes them and where they lie."""

    own: ExpertWork
    pooled: ExpertWork
    on_disk: ExpertWork  # some of either


@dataclass(frozen=True)
class Pooling:
    """This describes the layers for which a stage asks the pool."""

    speed: Speed
    layers: int = 0
    backend: str = "cpu"  # the stage's
    pairs: int = 0  # the experts that a token chooses in one layer
    slots: ExpertWork = NO_EXPERTS  # those of these layers that the stage holds
    beside: Workload = NO_EXPERTS.per_token  # their shared experts
    misses: float = 1  # the share of their uses in decode that go to the pool


@dataclass(frozen=True)
class StageCost:
    """This predicts a stage's time for `rows` tokens from `sequences` sequences of `context` tokens each."""

    speed: Speed | GpuSpeed
    work: Work
    experts: ExpertWork  # those that the stage computes
    pooled: ExpertWork = NO_EXPERTS
    pooling: Pooling | None = None
    paged: ExpertWork = NO_EXPERTS  # those of either kind that come from the cache
    cache_share: float = 1  # of those, that it has room for
    disk_bandwidth: float = 1
    stream_from: int | None = None
    pcie_bandwidth: float = 0
    ahead_bytes: float = 0  # of VRAM, for the experts that are copied ahead of their routes
    host_seconds: float = 0  # that a GPU's stage spends on each micro-batch, whatever its size

    @cached_property
    def in_prefill(self) -> DividedExperts:
        """A prompt uses nearly every expert, so it gains nothing from where the hot ones are."""
        return DividedExperts(self.experts, self.pooled, self.paged.part(1 - self.cache_share))

    @cached_property
    def in_decode(self) -> DividedExperts:
        own, pooled, on_disk = self.in_prefill
        if self.pooling and self.pooling.slots.count:
            colder = self.pooling.misses * (1 + self.pooling.slots.count / pooled.count)
            own = replace(own, per_token=own.per_token + pooled.used(1 - colder).per_token)
            pooled, on_disk = pooled.used(colder), on_disk.used(colder)
        if self.cache_share < 1:
            on_disk = on_disk.used(ADAPTIVE.misses(self.cache_share) / (1 - self.cache_share))
        return DividedExperts(own, pooled, on_disk)

    def times(self, rows: int, sequences: int, context: int) -> Times:
        speed, (own, pooled, on_disk) = self.speed, self._routed(rows)
        device = self.host_seconds + speed.layer_seconds(self.work, rows, sequences, context)
        device += speed.expert_seconds(own, rows)
        if isinstance(speed, GpuSpeed) and rows > DECODE_ROWS and 1 < sequences < rows:  # it has no graph
            device = max(device, speed.launches(self.work.calls + own.calls, rows) * costs.CALL_SECONDS)
        disk = (
            on_disk.load(rows).bytes + rows * self.work.disk_reads * _SMALL_READ_BYTES
        ) / self.disk_bandwidth
        if not self.pooling:
            return Times(device, 0, disk, 0)
        if self.stream_from and rows >= self.stream_from:
            streamed = speed.expert_seconds(pooled, rows, streamed=True)
            device += streamed + self.pooling.layers * costs.POOL_REQUEST_SECONDS
            pcie, overlap = pooled.load(rows).bytes / self.pcie_bandwidth, 0.0
            if self.ahead_bytes and _is_long(pooled, rows):
                # Beside a layer's other work, the copies go on only until that VRAM is full.
                ahead = self.pooling.layers * self.ahead_bytes / self.pcie_bandwidth
                overlap = min(device, pcie, streamed + ahead)
            return Times(device, 0, disk, pcie, overlap)
        pool = self.pooling.speed.seconds(pooled.load(rows))
        asking, waiting, overlap = self._hand_off(self.pooling, rows)
        return Times(device + asking, pool + waiting, disk, 0, min(overlap, pool + waiting + disk))

    def _routed(self, rows: int) -> DividedExperts:
        return self.in_decode if rows <= DECODE_ROWS else self.in_prefill

    def _hand_off(self, pooling: Pooling, rows: int) -> tuple[float, float, float]:
        """Returns what asking adds to the device's time and the pool's, and the device's work meanwhile."""
        if pooling.backend == "cpu":
            return 0, pooling.layers * _MAILBOX_SECONDS, 0
        if rows > DECODE_ROWS or not isinstance(self.speed, GpuSpeed):
            return pooling.layers * costs.POOL_REQUEST_SECONDS, pooling.layers * costs.MISS_SECONDS, 0
        hits, pairs = 1 - pooling.misses, rows * pooling.pairs
        any_miss = 1 - hits**pairs
        # The GPU's own experts overlap the pool only where another of the layer's choices is a miss.
        layers = pooling.slots + self.pooled
        overlap = hits * self.speed.routed_seconds(layers, rows) * (1 - hits ** (pairs - 1))
        overlap += self.speed.dense_seconds(pooling.beside, rows) * any_miss
        waiting = pooling.layers * any_miss * costs.MISS_SECONDS
        kernels = pooling.layers * costs.POOLED_LAYER_KERNELS * costs.KERNEL_SECONDS
        return kernels, waiting, overlap

    def seconds(self, rows: int, sequences: int, context: int) -> float:
        """Returns the time from entering the stage to leaving it, with nothing else in flight."""
        return self.times(rows, sequences, context).seconds

    def bytes_read(self, rows: int, sequences: int, context: int) -> float:
        """Returns what the stage reads of its own device's memory, which leaves out the pool's experts."""
        loads = *self.work.loads(rows, sequences, context), self._routed(rows).own.load(rows)
        return sum(load.bytes for load in loads)


def _is_long(experts: ExpertWork, rows: int) -> bool:
    """Tells whether a micro-batch is sure enough to use each expert for its copies to run ahead."""
    return round(rows * experts.uses_per_token, 6) >= USES_TO_COPY_AHEAD


def streaming_break_even(
    experts: ExpertWork, pool: Speed, gpu: Speed | GpuSpeed, pcie: float, most_rows: int, copies_ahead: bool
) -> int | None:
    """Returns from how many rows on it is quicker to copy these experts to the GPU than to ask the pool."""
    for rows in range(2 * _STREAMING_STEP, most_rows + 1, _STREAMING_STEP):
        load = experts.load(rows)
        parts = load.bytes / pcie, gpu.expert_seconds(experts, rows, streamed=True)
        if (max(parts) if copies_ahead and _is_long(experts, rows) else sum(parts)) < pool.seconds(load):
            return rows
    return None
