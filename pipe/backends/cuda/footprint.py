"""All the memory of a stage on a card: the executor's, and what moves data to and from it."""

from collections.abc import Sequence
from functools import lru_cache

from pipe.backends.backend import Footprint
from pipe.backends.cuda import embedding, sizes
from pipe.backends.cuda.device.driver import DRIVER_BYTES
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import block_bytes
from pipe.program.batch import Capacity
from pipe.program.ops import Ask, Experts, parts
from pipe.program.program import Program

UPLOAD_BUFFERS = 8
MOST_PIECE_BYTES = 4 << 20
SLABS = 2  # one fills while the other is computed on
MOST_SLAB_BYTES = 128 << 20
_PINNED_BYTES_PER_TABLE_BYTE = 512  # if the GPU maps pinned memory in pages of 4 KiB


def card_tensors(program: Program, streamed: Sequence[Experts]) -> list[Tensor]:
    biases = [tensor for op in streamed for tensor in parts(op, Tensor) if tensor not in op.mlp.weights]
    return [*sizes.device_tensors(program), *biases]


def piece_bytes(tensors: Sequence[Tensor]) -> int:
    """Of one of the buffers that weights pass through on their way to the card."""
    return min(MOST_PIECE_BYTES, max(block_bytes(tensor.offset, tensor.nbytes) for tensor in tensors))


def part_rooms(op: Experts) -> list[int]:
    """What the gate, up and down matrices of one expert take in a slab."""
    return [sizes.padded(stack.nbytes // stack.shape[0]) for stack in op.mlp.weights]


def slab_bytes(streamed: Sequence[Experts]) -> int:
    """Room for at least one expert of any layer, and for no more than its share of a whole layer."""

    def wanted(op: Experts) -> int:
        room, share = sum(part_rooms(op)), -(-op.mlp.gate.weight.shape[0] // SLABS)
        return room * max(min(MOST_SLAB_BYTES // room, share), 1)

    return max(map(wanted, streamed))


def staging_bytes(streamed: Sequence[Experts]) -> int:
    """Experts that are not pinned pass through these buffers."""
    return UPLOAD_BUFFERS * min(MOST_PIECE_BYTES, max(max(part_rooms(op)) for op in streamed))


def driver_bytes(streamed: Sequence[Experts]) -> int:
    """This allows for what the driver takes by itself, with its page tables for the pinned experts."""
    pinned = sum(stack.nbytes for op in streamed for stack in op.mlp.weights)
    return DRIVER_BYTES + pinned // _PINNED_BYTES_PER_TABLE_BYTE


def sums_bytes(streamed: Sequence[Experts], capacity: Capacity) -> int:
    return 4 * capacity.tokens * max(op.out.width for op in streamed)


def landing_floats(program: Program, capacity: Capacity) -> int:
    """Of one frame's place on the host: for its questions to the pool, and for the rows that are scored."""
    asked = [cut.x.width + cut.route.width for _, cut in program.body.stretches if isinstance(cut, Ask)]
    scored = sum(value.width for value in program.body.outputs) if program.head else 0
    return capacity.tokens * max([scored, *asked])


def logit_floats(program: Program, capacity: Capacity) -> int:
    return capacity.head_rows * program.head.outputs[0].width if program.head else 0


@lru_cache(maxsize=64)  # the planner asks again for each size that it tries
def _weight_and_piece_bytes(program: Program, streamed: tuple[Experts, ...]) -> tuple[int, int]:
    tensors = card_tensors(program, streamed)
    return sum(map(sizes.weight_bytes, tensors)), piece_bytes(tensors)


def footprint(program: Program, capacity: Capacity, streamed: Sequence[Experts] = ()) -> Footprint:
    """Without the context, which a process takes once for all of its stages on a card."""
    weights, piece = _weight_and_piece_bytes(program, tuple(streamed))
    streaming = SLABS * slab_bytes(streamed) + sums_bytes(streamed, capacity) if streamed else 0
    staged_floats = capacity.frames * landing_floats(program, capacity) + logit_floats(program, capacity)
    return Footprint(
        weights=weights,
        kv=sizes.kv_bytes(program, capacity),
        buffers=sizes.buffer_bytes(program, capacity, streamed) + streaming + driver_bytes(streamed),
        on_host=sizes.host_bytes(program, capacity)
        + embedding.host_bytes(program, capacity)
        + max(UPLOAD_BUFFERS * piece, staging_bytes(streamed) if streamed else 0)
        + 4 * staged_floats,
    )
