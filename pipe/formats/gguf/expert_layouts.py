"""This module presents any layout of routed experts as one gate, up and down stack for each layer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from pipe.errors import InputError
from pipe.formats.checkpoint import Matrices, Tensor

_SINGLE = re.compile(r"(blk\.[0-9]+\.ffn_(?:gate|up|down))\.(0|[1-9][0-9]{0,8})\.(weight|bias)")
_FUSED = re.compile(r"(blk\.[0-9]+)\.ffn_gate_up_exps\.(weight|bias|scale)")


def with_expert_stacks(stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Returns the tensors with the routed experts as stacks. Other tensors stay as they are."""
    tensors: dict[str, Tensor] = {}
    singles: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    stacks: list[Tensor] = []
    for name, tensor in stored.items():
        if single := _SINGLE.fullmatch(name):
            singles[f"{single[1]}_exps.{single[3]}"][int(single[2])] = tensor
        elif fused := _FUSED.fullmatch(name):
            stacks += _halves(tensor, *fused.groups())
        else:
            tensors[name] = tensor
    for stack in (*stacks, *(_stacked(name, experts) for name, experts in singles.items())):
        if tensors.setdefault(stack.name, stack) is not stack:
            raise InputError(f"{stack.path}: {stack.stored_names[0]} repeats the experts of {stack.name}")
    return tensors


def _stacked(name: str, experts: Mapping[int, Tensor]) -> Tensor:
    if missing := [number for number in range(len(experts)) if number not in experts]:
        last = experts[max(experts)]
        raise InputError(f"{last.path}: there is a tensor {last.name}, but none for expert {missing[0]}")
    first, *others = ordered = [experts[number] for number in range(len(experts))]
    for other in others:
        if (other.type, other.shape) != (first.type, first.shape):
            raise InputError(
                f"{other.path}: {other.name} is {other.type.name} {other.shape}, but {first.name} is "
                f"{first.type.name} {first.shape}; the experts of one layer must be stored alike"
            )
    apart = Matrices(
        first.nbytes,
        paths=tuple(each.path for each in ordered),
        offsets=tuple(each.offset for each in ordered),
        names=tuple(each.name for each in ordered),
    )
    return replace(first, name=name, shape=(len(ordered), *first.shape), apart=apart)


def _halves(fused: Tensor, block: str, suffix: str) -> Iterator[Tensor]:
    """Yields the gate and up stacks of a fused tensor.

    Each expert has the rows of its gate first, then those of its up. One scale serves both.
    """
    if suffix == "scale":
        whole = Matrices(fused.nbytes, (fused.path,), (fused.offset,), (fused.name,))
        yield from (
            replace(fused, name=f"{block}.ffn_{part}_exps.scale", apart=whole) for part in ("gate", "up")
        )
        return
    rank = 3 if suffix == "weight" else 2
    shape = (1,) * (rank - len(fused.shape)) + fused.shape  # writers may drop the axis of a lone expert
    if len(shape) != rank or not fused.nbytes or shape[1] % (2 if rank == 3 else 2 * fused.type.block_size):
        raise InputError(f"{fused.path}: {fused.name} has the shape {fused.shape}, which has no two halves")
    experts, rows, *width = shape
    size, end = fused.nbytes // experts // 2, fused.offset + fused.nbytes
    for part, offset in (("gate", fused.offset), ("up", fused.offset + size)):
        apart = Matrices(size, (fused.path,), range(offset, end, 2 * size), (fused.name,))
        name = f"{block}.ffn_{part}_exps.{suffix}"
        yield replace(fused, name=name, shape=(experts, rows // 2, *width), offset=offset, apart=apart)
