"""`pipe convert` writes a safetensors model as GGUF or SDNQ."""

import logging
import os
from argparse import Namespace
from pathlib import Path

from pipe.errors import InputError
from pipe.formats.conversion.convert import convert
from pipe.formats.converted import DEFAULT_QUANT
from pipe.formats.sdnq.config import folder_config, read_config
from pipe.formats.sdnq.convert import convert_to_sdnq
from pipe.formats.sdnq.folder import refuse_unscaled
from pipe.formats.sources import HubRepo, convertible_type, parse_source
from pipe.units import format_size


def execute(arguments: Namespace) -> None:
    source, named = parse_source(arguments.source)
    if arguments.output and arguments.outfile:
        raise InputError(f"two outputs are named: {arguments.output} and {arguments.outfile}")
    write = _write_sdnq if arguments.to == "sdnq" else _write_gguf
    output = write(arguments, source, named, arguments.output or arguments.outfile)
    size = sum(path.stat().st_size for path in (output.iterdir() if output.is_dir() else [output]))
    logging.getLogger("pipe").info("wrote %s (%s)", output, format_size(size))


def _write_gguf(arguments: Namespace, source: Path | HubRepo, named: str | None, typed: str | None) -> Path:
    quant = convertible_type(arguments.type or named or DEFAULT_QUANT)
    if named and named != quant:
        raise InputError(f"two types are named: {named} and {quant}")
    if arguments.config:
        raise InputError("--config belongs to --to sdnq")
    if isinstance(source, Path) and source.is_dir():
        if folder_config(source):
            raise InputError(f"{source}: an SDNQ checkpoint runs as it is; for a GGUF, convert the original")
        refuse_unscaled(source)
    output = Path(typed or ".")
    if os.path.isdir(output):  # noqa: PTH112 (Path.is_dir raises where access is denied)
        output /= f"{_name(source)}-{quant}.gguf"
    convert(arguments.source, output, quant)
    return output


def _write_sdnq(arguments: Namespace, source: Path | HubRepo, named: str | None, typed: str | None) -> Path:
    if not arguments.config:
        raise InputError('--to sdnq needs --config FILE, which may be as short as {"weights_dtype": "int8"}')
    if arguments.type or named:
        raise InputError(f"--to sdnq takes its types from --config, not from {arguments.type or named}")
    output = Path(os.path.expanduser(typed or f"{_name(source)}-sdnq")).absolute()  # noqa: PTH111
    convert_to_sdnq(source, output, read_config(Path(os.path.expanduser(arguments.config))))  # noqa: PTH111
    return output


def _name(source: Path | HubRepo) -> str:
    return source.resolve().name if isinstance(source, Path) else source.name.partition("/")[2]
