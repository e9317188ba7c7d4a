"""This writes a GGUF file with a real model's shapes and types, and random weights or none."""

import math
import os
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import gguf
import numpy as np

from bench.support.models.random_blocks import random_blocks
from bench.support.models.synthetic_vocabulary import SyntheticVocabulary, add_vocabulary
from pipe.formats import checkpoint
from pipe.formats.quants import quant_type
from pipe.progress import progress

WEIGHTS_PER_WRITE = 1 << 22
_WRITES_AT_ONCE = 4  # filling the page cache takes longer than making the weights

Keys = Mapping[str, bool | int | float | str | list[int]]


@dataclass(frozen=True)
class RandomTensor:
    """This is a tensor's name, type and shape, with the distribution of its random weights."""

    name: str
    kind: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0

    @property
    def size(self) -> int:
        return quant_type(self.kind).nbytes(math.prod(self.shape))

    def pieces(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        if self.kind == "I32":  # each row has distinct experts, of twice as many as the mean
            yield (
                rng.random((self.shape[0], round(2 * self.mean)))
                .argsort()[:, : self.shape[1]]
                .astype("<i4", "C")
            )
            return
        total = math.prod(self.shape)
        for start in range(0, total, WEIGHTS_PER_WRITE):
            count = min(WEIGHTS_PER_WRITE, total - start)
            if self.kind == "F32":
                reach = self.deviation * math.sqrt(3)
                yield rng.uniform(self.mean - reach, self.mean + reach, count).astype(np.float32)
            else:
                yield random_blocks(rng, self.kind, count, self.deviation)


def matrix(name: str, *shape: int, kind: str = "Q4_K", gain: float = 1.0) -> RandomTensor:
    return RandomTensor(f"{name}.weight", kind, shape, gain / math.sqrt(shape[-1]))


def norm(name: str, width: int) -> RandomTensor:
    return RandomTensor(f"{name}.weight", "F32", (width,), 0.05, mean=1.0)


def mtp_input(block: int, width: int) -> list[RandomTensor]:
    """Returns the tensors in front of an MTP head's layer."""
    name = f"blk.{block}.nextn"
    return [
        norm(f"{name}.enorm", width),
        norm(f"{name}.hnorm", width),
        matrix(f"{name}.eh_proj", width, 2 * width),
    ]


def mixed_kind(index: int, count: int) -> str:
    """Returns a layer's type in Q4_K_M, which spends more bits on the first and last eighths, and on every
    third layer between.
    """
    more_bits = index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2
    return "Q6_K" if more_bits else "Q4_K"


@dataclass(frozen=True)
class Shape:
    """A shape is all of a model file but its weights: its metadata, tensors and vocabulary."""

    name: str
    architecture: str
    hyperparameters: Keys
    tensors: list[RandomTensor]
    vocabulary: SyntheticVocabulary | None
    file_type: int = gguf.LlamaFileType.MOSTLY_Q4_K_M
    general: Keys = field(default_factory=dict)


def header_only(shape: Shape) -> checkpoint.Checkpoint:
    """Returns a checkpoint whose tensors lie in no file."""
    fields = {f"{shape.architecture}.{key}": value for key, value in shape.hyperparameters.items()}
    tensors = {
        each.name: checkpoint.Tensor(each.name, each.shape, quant_type(each.kind), Path(), 0)
        for each in shape.tensors
    }
    return checkpoint.Checkpoint(
        Path(shape.name), (), {"general.architecture": shape.architecture} | fields, tensors
    )


def write_shaped(path: Path, shape: Shape, sparse: bool = False) -> None:
    """Writes the file. A sparse one has the header alone: its weights read as zeros, and take no room."""
    _write_header(path, shape)
    rng, total = np.random.default_rng(0), sum(tensor.size for tensor in shape.tensors)
    writing: deque[Future[None]] = deque()
    with progress("writing", total) as advance, ThreadPoolExecutor(_WRITES_AT_ONCE) as writers:
        end = path.stat().st_size
        for tensor in shape.tensors:
            place = end + -end % gguf.GGUF_DEFAULT_ALIGNMENT
            end = place + tensor.size
            for piece in () if sparse else tensor.pieces(rng):
                if len(writing) == _WRITES_AT_ONCE:
                    writing.popleft().result()
                writing.append(writers.submit(_write_at, path, place, piece))
                place += piece.nbytes
                advance(piece.nbytes)
        for write in writing:
            write.result()
    os.truncate(path, end)


def _write_at(path: Path, place: int, piece: np.ndarray) -> None:
    with path.open("r+b") as file:
        file.seek(place)
        file.write(piece.data)


def create(output: Path, shape: Shape, sparse: bool = False) -> None:
    """Writes the file for a command: it replaces no file, and leaves no part of one."""
    if output.exists():
        raise SystemExit(f"{output} already exists")
    partial = output.with_name(f"{output.name}.partial")
    try:
        write_shaped(partial, shape, sparse)
        partial.rename(output)
    except OSError as error:
        raise SystemExit(f"cannot write {output}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def _write_header(path: Path, shape: Shape) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_type("model")
    writer.add_name(f"Random weights in the shape of {shape.name}")
    for key, value in shape.general.items():
        writer.add_key_value(f"general.{key}", value, gguf.GGUFValueType.get_type(value))
    for key, value in shape.hyperparameters.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        items = gguf.GGUFValueType.UINT64 if key.startswith(("ple.head_", "ple.layer_")) else None
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind, items)
    if shape.vocabulary:
        add_vocabulary(writer, shape.vocabulary)
    writer.add_quantization_version(2)
    writer.add_file_type(shape.file_type)
    for tensor in shape.tensors:
        ggml_type = cast(gguf.GGMLQuantizationType, quant_type(tensor.kind).id)  # the package lacks some
        # Any dtype but uint8 tells the writer that the shape counts weights, not bytes.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
