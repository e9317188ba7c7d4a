"""This module converts a Hugging Face checkpoint to GGUF."""

import os
import sys
from pathlib import Path

import gguf

from pipe.errors import InputError
from pipe.formats.cache import CONVERT_VERSION
from pipe.formats.checkpoint import Checkpoint, Tensor
from pipe.formats.conversion.config import read_config
from pipe.formats.conversion.describe import describe_weights, folder_metadata
from pipe.formats.conversion.writer import FileLayout, lay_out, write_gguf
from pipe.formats.gguf.header import MAGIC, parse_header
from pipe.formats.gguf.reader import from_shards, one_shard
from pipe.formats.io.files import open_regular
from pipe.formats.safetensors import index_safetensors
from pipe.formats.sources import HubRepo, convertible_type, parse_source


def convert(source: str | os.PathLike[str], output: Path, quant: str = "Q8_0") -> None:
    """Writes a safetensors folder or hub model to `output`. A :QUANT on `source` overrides `quant`."""
    quant = convertible_type(quant)
    parsed, named_quant = parse_source(source)
    if isinstance(parsed, Path) and not parsed.is_dir():
        raise InputError(f"{parsed}: only a safetensors folder or a hub model can be converted")
    convert_source(parsed, Path(output), convertible_type(named_quant or quant))


def convert_source(source: Path | HubRepo, output: Path, quant: str) -> Path:
    """Converts the source, and returns the folder that it has read."""
    check_replaceable(output)
    if isinstance(source, HubRepo):
        from pipe.formats.conversion.download import fetch_checkpoint  # a folder needs no hub client

        folder = fetch_checkpoint(source)
    else:
        folder = source
    layout, tensors = _lay_out(source, folder, quant)
    print(f"Converting {source} to {quant}: {output}", file=sys.stderr)
    write_gguf(output, layout, tensors)
    return folder


def converted_header(source: Path | HubRepo, folder: Path, quant: str) -> Checkpoint:
    """Returns the checkpoint that converting the source's `folder` would make. It reads no weights."""
    layout, _ = _lay_out(source, folder, quant)

    def open_file(path: Path) -> Checkpoint:
        header = parse_header(path, layout.size, lambda start: layout.header[start:])
        return one_shard(path, header, layout.size)

    return from_shards(Path(f"{source}:{quant}"), open_file, lambda _: True)


def _lay_out(source: Path | HubRepo, folder: Path, quant: str) -> tuple[FileLayout, dict[str, Tensor]]:
    name = source.name.partition("/")[2] if isinstance(source, HubRepo) else source.resolve().name
    if read_config(folder).config.section("quantization_config").metadata.get("quant_method") == "sdnq":
        raise InputError(f"{source}: an SDNQ checkpoint runs as it is, and is not converted to GGUF")
    tensors = index_safetensors(folder)
    weights = describe_weights(folder, tensors)
    file_type = "ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"
    about_file = {
        "general.file_type": int(gguf.LlamaFileType[file_type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "pipe.convert.version": CONVERT_VERSION,
    }
    return lay_out(folder_metadata(folder, name, about_file), weights, tensors, quant), tensors


def check_replaceable(output: Path) -> None:
    """Refuses to replace any but a GGUF or empty file, which rules out every input of a conversion."""
    if not os.path.isdir(output.parent):  # noqa: PTH112 (Path.is_dir raises where access is denied)
        raise InputError(f"{output}: cannot be written: {output.parent} is not a folder")
    if os.access(output, os.F_OK):
        with open_regular(output) as descriptor:
            if os.pread(descriptor, len(MAGIC), 0) not in (MAGIC, b""):
                raise InputError(f"{output}: exists and is not a GGUF file, so it will not be overwritten")
