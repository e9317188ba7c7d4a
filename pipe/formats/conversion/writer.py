"""This module writes a GGUF file, a slab of values at a time."""

import io
import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.conversion.layout import Weight
from pipe.formats.conversion.values import check_floats, check_mxfp4, float_slabs, mxfp4_slabs
from pipe.formats.gguf.header import DEFAULT_ALIGNMENT
from pipe.formats.io.atomic import atomic_output
from pipe.formats.quants import QuantType, quant_type
from pipe.progress import progress
from pipe.units import round_up

_F16_MAX = 65504.0
# A block's scale is a float16, and multiplies integers up to 127 or 8.
_LARGEST_VALUE = {
    "F32": float(np.finfo("f4").max),
    "F16": _F16_MAX,
    "Q8_0": 127 * _F16_MAX,
    "Q4_0": 8 * _F16_MAX,
}
_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    np.int32: gguf.GGUFValueType.INT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


class FileLayout(NamedTuple):
    """This is all of a GGUF file but its weights."""

    header: bytes
    stored: list[tuple[Weight, QuantType]]
    size: int


def lay_out(
    metadata: dict[str, Any], weights: list[Weight], tensors: Mapping[str, Tensor], quant: str
) -> FileLayout:
    for weight in weights:
        for piece in weight.pieces:
            (check_mxfp4 if weight.storage == "MXFP4" else check_floats)(piece, tensors)
    stored = [(weight, _storage(weight, quant_type(quant))) for weight in weights]
    try:
        header = _header(metadata, stored)
    except (UnicodeEncodeError, OverflowError, struct.error) as error:
        raise InputError(
            f"the model's settings hold text or a number that GGUF cannot store: {error}"
        ) from None
    sizes = [len(header), *(stored_as.nbytes(math.prod(weight.shape)) for weight, stored_as in stored)]
    return FileLayout(header, stored, sum(round_up(size, DEFAULT_ALIGNMENT) for size in sizes))


def write_gguf(output: Path, layout: FileLayout, tensors: Mapping[str, Tensor]) -> None:
    header, stored, total = layout
    with atomic_output(output, total) as file, progress("Converting", total) as advance:

        def pad() -> None:
            advance(file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT)))

        advance(file.write(header))
        for weight, stored_as in stored:
            pad()
            for blocks in _stored_slabs(weight, tensors, stored_as):
                advance(file.write(blocks.data))
        pad()


def _storage(weight: Weight, wanted: QuantType) -> QuantType:
    if weight.storage:
        return quant_type(weight.storage)
    return quant_type("F16") if weight.shape[-1] % wanted.block_size else wanted


def _stored_slabs(
    weight: Weight, tensors: Mapping[str, Tensor], stored_as: QuantType
) -> Iterator[np.ndarray]:
    if weight.storage == "MXFP4":
        return mxfp4_slabs(weight, tensors)
    return (_encode(weight.name, slab, stored_as) for slab in float_slabs(weight, tensors))


def _encode(name: str, values: np.ndarray, stored_as: QuantType) -> np.ndarray:
    peak = float(np.abs(values).max())
    if not peak <= _LARGEST_VALUE[stored_as.name]:  # also true of NaN
        raise InputError(
            f"the weights for {name} hold the value {peak}, which cannot be stored as {stored_as.name}"
        )
    with np.errstate(all="ignore"):  # blocks of tiny values overflow 1 / scale, and get a scale of zero
        return gguf.quantize(values, gguf.GGMLQuantizationType(stored_as.id))


class _HeaderWriter(gguf.GGUFWriter):
    """This lays out only the header: the gguf package's writer wants a named file and whole tensors."""

    def __init__(self, architecture: str) -> None:
        super().__init__(None, architecture)
        self.header: Any = io.BytesIO()

    def open_output_file(self, path: Path | None = None) -> None:
        self.fout, self.state = [self.header], gguf.WriterState.EMPTY


def _header(metadata: dict[str, Any], stored: list[tuple[Weight, QuantType]]) -> bytes:
    writer = _HeaderWriter(metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    for weight, stored_as in stored:
        size, raw_type = stored_as.nbytes(math.prod(weight.shape)), gguf.GGMLQuantizationType(stored_as.id)
        writer.add_tensor_info(weight.name, weight.shape, np.dtype("f4"), size, raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return bytes(writer.header.getvalue())
