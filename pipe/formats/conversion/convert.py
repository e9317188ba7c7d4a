"""This module converts a Hugging Face checkpoint to GGUF."""

import os
import sys
from pathlib import Path

import gguf

from pipe.errors import InputError
from pipe.formats.cache import CONVERT_VERSION
from pipe.formats.conversion.config import read_config
from pipe.formats.conversion.describe import describe_weights, folder_metadata
from pipe.formats.conversion.writer import write_gguf
from pipe.formats.gguf.header import MAGIC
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

        folder, name = fetch_checkpoint(source), source.name.partition("/")[2]
    else:
        folder, name = source, source.resolve().name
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
    metadata = folder_metadata(folder, name, about_file)
    print(f"Converting {source} to {quant}: {output}", file=sys.stderr)
    write_gguf(output, metadata, weights, tensors, quant)
    return folder


def check_replaceable(output: Path) -> None:
    """Refuses to replace any but a GGUF or empty file, which rules out every input of a conversion."""
    if not os.path.isdir(output.parent):  # noqa: PTH112 (Path.is_dir raises where access is denied)
        raise InputError(f"{output}: cannot be written: {output.parent} is not a folder")
    if os.access(output, os.F_OK):
        with open_regular(output) as descriptor:
            if os.pread(descriptor, len(MAGIC), 0) not in (MAGIC, b""):
                raise InputError(f"{output}: exists and is not a GGUF file, so it will not be overwritten")
