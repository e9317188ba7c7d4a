"""This module reads the tensor index of a safetensors checkpoint, sharded or not. No weights are read."""

import math
import os
from pathlib import Path
from typing import Any

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.files import SNIFF_BYTES, check_extents, failed_download, open_regular
from pipe.formats.io.json_files import MAX_JSON_BYTES, parse_json, read_settings
from pipe.formats.quants import QuantType, quant_type
from pipe.formats.sources import list_folder

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
DIFFUSERS_PREFIX = "diffusion_pytorch_"
MAX_DIMENSIONS = 8

_SIZES_UNKNOWN_TO_GGUF = {"BOOL": 1, "U8": 1, "U16": 2, "U32": 4, "U64": 8, "F8_E4M3": 1, "F8_E5M2": 1}
DTYPES = {
    **{name: quant_type(name) for name in ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")},
    **{name: QuantType(name, -1, 1, size) for name, size in _SIZES_UNKNOWN_TO_GGUF.items()},
}


def index_safetensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in _weight_files(folder):
        for tensor in _read_header(folder / name):
            if tensor.name in tensors:
                other = tensors[tensor.name].path.name
                raise InputError(f"{tensor.path}: duplicate tensor {tensor.name!r}, also in {other}")
            tensors[tensor.name] = tensor
    return tensors


def indexed_shards(index: Path) -> list[str]:
    """Returns the files that an index names, all of which must lie beside it."""
    weight_map = read_settings(index).section("weight_map")
    names = sorted({weight_map.text(tensor) for tensor in weight_map.metadata})
    for name in names:
        if "/" in name or not name.isprintable() or not name.endswith(".safetensors"):
            raise InputError(f"{index}: {name!r} is not the name of a .safetensors file in this folder")
    if not names:
        raise InputError(f"{index}: its weight_map is missing or empty")
    return names


def _weight_files(folder: Path) -> list[str]:
    names = list_folder(folder)
    for prefix in ("", DIFFUSERS_PREFIX):
        if prefix + SINGLE_FILE in names:
            return [prefix + SINGLE_FILE]
        if prefix + INDEX_FILE in names:
            return indexed_shards(folder / (prefix + INDEX_FILE))
    if found := [name for name in names if name.endswith(".safetensors")]:
        return found
    raise InputError(f"{folder}: holds no .safetensors file (pickled .bin or .pth weights are never loaded)")


def _read_header(path: Path) -> list[Tensor]:
    with open_regular(path) as descriptor:
        size, head = os.fstat(descriptor).st_size, os.pread(descriptor, SNIFF_BYTES, 0)
        data_start = 8 + int.from_bytes(head[:8], "little")
        if head[8:9] != b"{":
            cause = failed_download(head) or f"it starts with {head[:24]!r}"
            raise InputError(f"{path}: not a safetensors file: {cause}")
        if data_start > MAX_JSON_BYTES:
            raise InputError(f"{path}: a header of {data_start:,} bytes; the limit is {MAX_JSON_BYTES:,}")
        if data_start > size:
            raise InputError(
                f"{path}: truncated inside its header: at least {data_start - size:,} bytes are missing"
            )
        entries = parse_json(path, os.pread(descriptor, data_start - 8, 8))
    entries.pop("__metadata__", None)
    tensors = [_tensor(path, name, entry, data_start) for name, entry in entries.items()]
    check_extents(path, tensors, data_start, size)
    return tensors


def _tensor(path: Path, name: str, entry: Any, data_start: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if len(
            shape
        ) <= MAX_DIMENSIONS and all(map(_is_size, (*shape, begin, end))):
            if dtype not in DTYPES:
                raise InputError(f"{path}: tensor {name!r} is stored as {dtype!r}, which is not supported")
            if DTYPES[dtype].nbytes(math.prod(shape)) != end - begin:
                raise InputError(
                    f"{path}: tensor {name!r} of shape {shape} cannot take {end - begin:,} bytes"
                )
            return Tensor(name, tuple(shape), DTYPES[dtype], path, data_start + begin)
    raise InputError(f"{path}: corrupt header: tensor {name!r} lacks a valid dtype, shape or data_offsets")


def _is_size(number: Any) -> bool:
    return type(number) is int and 0 <= number < 1 << 63
