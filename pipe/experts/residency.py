"""A stage that shares a layer with the pool has slots for some experts, and may change which they hold."""

from collections.abc import Callable, Collection, Mapping, Sequence

from pipe.experts.cache import ExpertCache
from pipe.experts.page_map import one_expert
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import Bytes, ReadPolicy, aligned_bytes, block_bytes
from pipe.formats.io.tensor_files import TensorFiles
from pipe.program.ops import Experts


class ExpertSlots:
    """This is the host's record of the slot that each resident expert of one layer is in."""

    def __init__(self, op: Experts) -> None:
        self.op = op
        self.slot_of = {expert: slot for slot, expert in enumerate(op.resident)}

    def change_to(
        self,
        experts: Collection[int],
        stacks: Sequence[Tensor],
        store: Callable[[int, list[Bytes]], None],
        reads: ReadPolicy,
        cache: ExpertCache | None,
    ) -> None:
        """Reads each incoming expert's part of the `stacks`, and has `store` put them into a freed slot.

        After an OSError, `slot_of` still says what the slots hold.
        """
        layer, wanted = self.op.layer, set(experts)
        if not len(experts) == len(wanted & set(range(self.op.count))) == len(self.slot_of):
            raise ValueError(
                f"layer {layer} holds {len(self.slot_of)} different experts of {self.op.count}, "
                f"so it cannot hold {sorted(experts)}"
            )
        files = TensorFiles(stacks, reads)
        leaving, entering = sorted(self.slot_of.keys() - wanted), sorted(wanted - self.slot_of.keys())
        for old, new in zip(leaving, entering, strict=True):
            store(self.slot_of[old], [_read(files, one_expert(stack, new)) for stack in stacks])
            self.slot_of[new] = self.slot_of.pop(old)
            if cache:
                cache.demote(layer, new)


def slots_of(shared: Mapping[int, ExpertSlots], layer: int) -> ExpertSlots:
    if layer not in shared:
        raise ValueError(f"this stage does not share layer {layer} with the pool")
    return shared[layer]


def _read(files: TensorFiles, tensor: Tensor) -> Bytes:
    return files.load(tensor, 0, tensor.nbytes, aligned_bytes(block_bytes(tensor.offset, tensor.nbytes)))
