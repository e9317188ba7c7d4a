"""`pipe convert`: safetensors to GGUF."""

import logging
import os
from argparse import Namespace
from pathlib import Path

from pipe.errors import InputError
from pipe.formats.convert import convert
from pipe.formats.locate import DEFAULT_QUANT
from pipe.formats.sources import convertible_type, parse_source
from pipe.planning.sizes import format_size


def execute(arguments: Namespace) -> None:
    source, named = parse_source(arguments.source)
    quant = convertible_type(arguments.type or named or DEFAULT_QUANT)
    if named and named != quant:
        raise InputError(f"two types are named: {named} and {quant}")
    if arguments.output and arguments.outfile:
        raise InputError(f"two outputs are named: {arguments.output} and {arguments.outfile}")
    output = Path(arguments.output or arguments.outfile or ".")
    if os.path.isdir(output):  # noqa: PTH112 (Path.is_dir raises where access is denied)
        name = source.resolve().name if isinstance(source, Path) else source.name.partition("/")[2]
        output /= f"{name}-{quant}.gguf"
    convert(arguments.source, output, quant)
    logging.getLogger("pipe").info("wrote %s (%s)", output, format_size(output.stat().st_size))
