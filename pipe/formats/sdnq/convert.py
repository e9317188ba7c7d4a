"""This module quantizes a safetensors checkpoint of any architecture into a folder that sdnq loads."""

import json
import math
import os
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.atomic import atomic_folder, check_vacant
from pipe.formats.io.files import open_regular
from pipe.formats.io.json_files import read_json, read_settings
from pipe.formats.io.reads import read_into
from pipe.formats.safetensors import DIFFUSERS_PREFIX, DTYPES, INDEX_FILE, SINGLE_FILE, index_safetensors
from pipe.formats.sdnq.config import CONFIG_FILE, NEWEST_VERSION, SdnqConfig
from pipe.formats.sdnq.folder import is_quantized
from pipe.formats.sdnq.quantize import Band, Output, QuantizeJob
from pipe.formats.sdnq.recipe import MULTIPLIES_UNSIGNED, ROTATES_BY_FOURS
from pipe.formats.sdnq.selection import Selection
from pipe.formats.sources import HubRepo, list_folder
from pipe.progress import progress

_COPY_BYTES = 8 << 20
# Weights in any format, and their indexes, whose names may hold a variant such as fp16.
_WEIGHT_FILE = re.compile(
    r".*\.(safetensors|gguf|bin|pth?|ckpt|onnx(_data)?|msgpack|h5|ot|index(\.\w+)?\.json)", re.DOTALL
)
# The settings that are honoured. Any other would promise the loader something that was not done.
_LAYER_KEYS = (
    *("weights_dtype", "group_size", "dequantize_fp32", "use_quantized_matmul", "quantized_matmul_dtype"),
    *("use_hadamard", "hadamard_group_size", "use_svd", "svd_rank", "svd_steps"),
)
_MODEL_KEYS = ("quant_embedding", "modules_to_not_use_matmul", "modules_dtype_dict")


class Shard:
    """A shard lays out one safetensors file of the output, and writes its tensors band by band."""

    def __init__(self, outputs: Sequence[Output]) -> None:
        self.outputs = {output.name: output for output in outputs}
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._starts: dict[str, int] = {}
        self._written = dict.fromkeys(self.outputs, 0)  # bytes, or of a transposed tensor its columns
        self.data_bytes = 0
        # The format allows no gaps, so only this order keeps every tensor aligned.
        for name, kind, shape, _ in sorted(outputs, key=lambda output: -DTYPES[output.type].block_bytes):
            start = self._starts[name] = self.data_bytes
            self.data_bytes += DTYPES[kind].nbytes(math.prod(shape))
            entries[name] = {"dtype": kind, "shape": shape, "data_offsets": (start, self.data_bytes)}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.file_bytes = len(self._header) + self.data_bytes

    def write_header(self, descriptor: int) -> None:
        _write_at(descriptor, np.frombuffer(self._header, np.uint8), 0)

    def write(self, descriptor: int, band: Band) -> None:
        output, done = self.outputs[band.name], self._written[band.name]
        origin, size = len(self._header) + self._starts[band.name], band.values.itemsize
        if not output.transposed:
            _write_at(descriptor, band.values, origin + done)
            self._written[band.name] += band.values.nbytes
        elif len(band.values) == output.shape[1]:
            _write_at(descriptor, band.values.T, origin)
        else:
            for row, values in enumerate(np.ascontiguousarray(band.values.T)):
                _write_at(descriptor, values, origin + (row * output.shape[1] + done) * size)
            self._written[band.name] += len(band.values)


def _write_at(descriptor: int, values: np.ndarray, offset: int) -> None:
    left = np.ascontiguousarray(values).data.cast("B")
    while left:
        count = os.pwrite(descriptor, left, offset)
        left, offset = left[count:], offset + count


def convert_to_sdnq(source: Path | HubRepo, output: Path, config: SdnqConfig) -> None:
    check_vacant(output)
    if config.settings.flag("use_dynamic_quantization", False):
        raise InputError(
            f"{config.path}: use_dynamic_quantization is not supported; "
            "set it to false to take the types from weights_dtype and modules_dtype_dict"
        )
    if unknown := ", ".join(repr(key[:80]) for key in config.unknown_keys()):
        print(f"Note: keys that sdnq does not have are left out: {unknown}", file=sys.stderr)
    folder = _fetched(source)
    tensors, model = index_safetensors(folder), read_settings(folder / "config.json", optional=True)
    if "quantization_config" in model.metadata:
        raise InputError(f"{model.path}: this checkpoint is already quantized; convert the original")
    if coded := next((each for each in tensors.values() if is_quantized(each, tensors)), None):
        raise InputError(f"{coded.path}: {coded.name} is already quantized; convert the original")
    selection = Selection(config, model, tensors)
    if not selection.jobs:
        raise InputError(
            f"{folder}: {config.path.name} leaves no linear layer of this checkpoint to quantize"
        )
    for note in _notes(config, selection):
        print(f"Note: {note}", file=sys.stderr)
    print(f"Quantizing {len(selection.jobs):,} of {len(tensors):,} tensors into {output}", file=sys.stderr)
    _write(folder, output, tensors, selection.jobs, _written_config(config, selection))


def _fetched(source: Path | HubRepo) -> Path:
    if isinstance(source, HubRepo):
        from pipe.formats.conversion.download import fetch_checkpoint  # a folder needs no hub client

        return fetch_checkpoint(source, any_architecture=True)
    if not source.is_dir():
        raise InputError(f"{source}: only a safetensors folder or a hub model can be converted")
    if (source / "model_index.json").exists() and not (source / "config.json").exists():
        raise InputError(
            f"{source}: this is a diffusion pipeline; name a part's folder, such as transformer/"
        )
    return source


def _write(
    folder: Path,
    output: Path,
    tensors: Mapping[str, Tensor],
    jobs: Mapping[str, QuantizeJob],
    config: dict[str, Any],
) -> None:
    """Writes the output folder, in which each source file becomes one of the same name."""
    sources: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in tensors.values():
        sources[tensor.path.name].append(tensor)
    shards = {name: Shard(list(_outputs(own, jobs, tensors))) for name, own in sources.items()}
    documents = _documents(folder, shards, config)
    copies = [
        path
        for name in list_folder(folder)
        if name not in documents and not _WEIGHT_FILE.fullmatch(name) and (path := folder / name).is_file()
    ]
    data_bytes = sum(shard.data_bytes for shard in shards.values())
    size = sum(shard.file_bytes for shard in shards.values()) + sum(map(len, documents.values()))
    size += sum(path.stat().st_size for path in copies)
    with atomic_folder(output, size) as create, progress("Quantizing", data_bytes) as advance:
        for name, content in documents.items():
            create(name).write(content)
        for path in copies:
            with open_regular(path) as source, open(source, "rb", closefd=False) as original:
                shutil.copyfileobj(original, create(path.name))
        for name, shard in shards.items():
            descriptor = create(name).fileno()
            shard.write_header(descriptor)
            for tensor in sources[name]:
                with np.errstate(all="ignore"):  # what overflows is refused by name
                    for band in jobs[tensor.name].bands() if tensor.name in jobs else _copied(tensor):
                        shard.write(descriptor, band)
                        advance(band.values.nbytes)


def _outputs(
    own: list[Tensor], jobs: Mapping[str, QuantizeJob], tensors: Mapping[str, Tensor]
) -> Iterator[Output]:
    for tensor in own:
        if tensor.name not in jobs:
            yield Output(tensor.name, tensor.type.name, tensor.shape)
            continue
        for output in jobs[tensor.name].outputs:
            if output.name != tensor.name and output.name in tensors:
                raise InputError(
                    f"{tensor.path}: {output.name} exists already; "
                    f"add {tensor.name} to modules_to_not_convert"
                )
            yield output


def _copied(tensor: Tensor) -> Iterator[Band]:
    for start in range(0, tensor.nbytes, _COPY_BYTES):
        piece = np.empty(min(_COPY_BYTES, tensor.nbytes - start), np.uint8)
        read_into(tensor, piece, start)
        yield Band(tensor.name, piece)


def _documents(folder: Path, shards: Mapping[str, Shard], config: dict[str, Any]) -> dict[str, bytes]:
    documents = {CONFIG_FILE: config}
    if (folder / "config.json").exists():
        documents["config.json"] = read_json(folder / "config.json") | {"quantization_config": config}
    # Loaders look for the index under one name, whatever the shards are called.
    diffusers = any(name.startswith(DIFFUSERS_PREFIX) for name in list_folder(folder))
    prefix = DIFFUSERS_PREFIX if diffusers else ""
    if list(shards) != [prefix + SINGLE_FILE]:
        documents[prefix + INDEX_FILE] = {
            "metadata": {"total_size": sum(shard.data_bytes for shard in shards.values())},
            "weight_map": {tensor: name for name, shard in shards.items() for tensor in shard.outputs},
        }
    return {name: json.dumps(document, indent=2).encode() + b"\n" for name, document in documents.items()}


def _written_config(config: SdnqConfig, selection: Selection) -> dict[str, Any]:
    given, overrides = config.settings, config.settings.section("modules_quant_config")

    def among(values: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: values[key] for key in keys if key in values}

    return {
        "quant_method": "sdnq",
        "sdnq_version": given.text("sdnq_version", NEWEST_VERSION),
        **among(given.metadata, _LAYER_KEYS + _MODEL_KEYS),
        "weights_dtype": given.text("weights_dtype", "int8").lower(),
        "hadamard_group_size": given.integer("hadamard_group_size", None) or config.hadamard_size(given),
        "add_skip_keys": False,
        "modules_quant_config": {
            entry: among(overrides.section(entry).metadata, _LAYER_KEYS) for entry in overrides.metadata
        },
        "modules_to_not_convert": [*config.not_converted.entries, *selection.unlisted],
    }


def _notes(config: SdnqConfig, selection: Selection) -> Iterator[str]:
    if selection.leaves_experts:
        yield (
            "routed experts stay as they are, since transformers 5 cannot load them quantized; "
            'for pipe alone, add "modules_dtype_dict": {"int8": ["experts"]}'
        )
    if config.settings.flag("quant_embedding", False) and selection.tied:
        yield "embeddings stay as they are, in spite of quant_embedding, since the head is tied or missing"
    if config.settings.flag("quant_conv", False):
        yield "convolutions stay as they are, in spite of quant_conv"
    if config.settings.flag("use_stochastic_rounding", False):
        yield "values are rounded to the nearest, in spite of use_stochastic_rounding"
    recipes = [job.recipe for job in selection.jobs.values()]
    rotates = config.version < ROTATES_BY_FOURS and any(each.hadamard_size for each in recipes)
    unsigned = config.version < MULTIPLIES_UNSIGNED and any(each.use_matmul > each.signed for each in recipes)
    if rotates or unsigned:
        yield "later releases of sdnq may read these settings otherwise than the config's sdnq_version does"
