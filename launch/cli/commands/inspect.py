"""`pipe inspect` shows what a model file holds, even for an architecture that pipe cannot run."""

import json
import math
from argparse import Namespace
from collections import defaultdict
from typing import Any

from launch.output.terminal import table
from pipe.formats.checkpoint import Checkpoint, Tensor
from pipe.formats.locate import open_model
from pipe.units import format_size

MAX_LISTED_VALUES = 256  # enough for one value per layer, and not for a vocabulary
MAX_SHOWN_CHARACTERS = 72


def execute(arguments: Namespace) -> None:
    checkpoint = open_model(arguments.model)
    print(json.dumps(_report(checkpoint)) if arguments.json else _describe(checkpoint, arguments.tensors))


def _listed(checkpoint: Checkpoint) -> list[Tensor]:
    """Returns the tensors to show: as stored, except for SDNQ, which stores a matrix in several parts."""
    return list((checkpoint.tensors if "sdnq.version" in checkpoint.metadata else checkpoint.stored).values())


def _report(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "files": [str(path) for path in checkpoint.shards],
        "metadata": {key: _plain(value) for key, value in checkpoint.metadata.items()},
        "tensors": [
            {"name": tensor.name, "type": tensor.type.name, "shape": tensor.shape, "bytes": tensor.nbytes}
            for tensor in _listed(checkpoint)
        ],
    }


def _describe(checkpoint: Checkpoint, every_tensor: bool) -> str:
    tensors = _listed(checkpoint)
    by_type: defaultdict[str, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_type[tensor.type.name].append(tensor)
    totals = [_total(name, group) for name, group in (*sorted(by_type.items()), ("all", tensors))]
    tables = [
        table([("file", path) for path in checkpoint.shards]),
        table([(_clip(key), _shown(value)) for key, value in checkpoint.metadata.items()]),
        table([("type", "tensors", "parameters", "size"), *totals]),
    ]
    if every_tensor:
        tables.append(table([("tensor", "type", "shape", "size"), *map(_row, tensors)]))
    return "\n\n".join(tables)


def _total(name: str, tensors: list[Tensor]) -> tuple[object, ...]:
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    return name, len(tensors), f"{parameters:,}", format_size(sum(tensor.nbytes for tensor in tensors))


def _row(tensor: Tensor) -> tuple[object, ...]:
    return (
        _clip(tensor.name),
        tensor.type.name,
        " x ".join(map(str, tensor.shape)),
        format_size(tensor.nbytes),
    )


def _plain(value: Any) -> Any:
    """Returns a metadata value as strict JSON."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float):
        return value
    if len(value) > MAX_LISTED_VALUES:
        return {"length": len(value)}
    return [_plain(item) for item in value]


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    plain = _plain(value)
    return f"[{len(value):,} values]" if isinstance(plain, dict) else _clip(str(plain))


def _clip(text: str) -> str:
    if len(text) <= MAX_SHOWN_CHARACTERS:
        return text
    return f"{text[:MAX_SHOWN_CHARACTERS]}... ({len(text):,} characters)"
