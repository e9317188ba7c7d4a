"""The launches for models of real sizes keep within a GPU's limits and their buffers. No kernel runs."""

import struct

import pytest

from bench.support.models.random_files import header_only
from bench.support.models.shaped import MODELS
from pipe.backends.cuda import sizes
from pipe.backends.cuda.device.driver import Buffer, matmul_operands, slot_format, slot_values
from pipe.backends.cuda.executor import Executor
from pipe.backends.cuda.jit.variants import Variant
from pipe.models.registry import load_model
from pipe.program.batch import Capacity, Chunk, blocks_for
from tests.support.emulator.driver import TURING, _require_limits

CONTEXT = 1 << 17
BLOCKS = blocks_for(CONTEXT)
CAPACITY = Capacity(
    micro_batch_tokens=2048, head_rows=16, kv_blocks=BLOCKS, sequences=40, window_blocks=BLOCKS
)


class DryGpu:
    """Checks each launch and matmul, and ignores the other calls."""

    identity, launches = TURING._replace(multiprocessors=132), 0

    def __getattr__(self, name):
        return lambda *arguments: 1 << 40

    def allocate(self, size):
        return Buffer(1 << 40, size)

    def map(self, memory):
        return Buffer(1 << 40, memory.nbytes)

    def load(self, source):
        return {name: name for name in source.kernels}

    def launch(self, stream, kernel, grid, block, arguments, shared_bytes=0):
        _require_limits(kernel, grid, block, shared_bytes)
        struct.pack(slot_format(arguments), *slot_values(arguments))  # refuses an int beyond 32 bits
        self.launches += 1

    def matmul(self, stream, *operands_and_shape):
        matmul_operands(*operands_and_shape)

    def capture(self, stream, enqueue):
        enqueue()
        return 1


@pytest.mark.parametrize("variant", [Variant(), Variant(tensor_cores=False), Variant(cublas_rows=128)])
@pytest.mark.parametrize("name", MODELS)
def test_the_last_layers_at_the_end_of_a_long_context(name, variant):
    model, gpu = load_model(header_only(MODELS[name].shape())), DryGpu()
    program = model.record(range(model.layer_count - 2, model.layer_count))
    weights = {tensor: gpu.allocate(sizes.weight_bytes(tensor)) for tensor in sizes.device_tensors(program)}
    executor = Executor(gpu, program, CAPACITY, weights, variant)
    tables = {group: list(range(BLOCKS)) for group in program.state_groups}
    for counts in ([1], [1] * 9, [1] * 32, [33], [1] * 40, [1, 1, 200, 7], [2048]):
        gpu.launches = 0
        executor.begin(0, 0, [Chunk([0] * count, CONTEXT - count, tables) for count in counts])
        executor.run(0, 0, 0)
        assert gpu.launches >= 2 * 9
    for rows in (1, CAPACITY.head_rows):
        executor.run_head(0, rows)
