"""These are the flags of `pipe selftest` alone."""

import re
from argparse import ArgumentParser, ArgumentTypeError

from launch.cli.flags.settings import add_setting
from pipe.settings import Settings
from pipe.settings.declaration import declarations


def add_selftest(parser: ArgumentParser) -> None:
    parser.add_argument("--layer", type=int, metavar="L", help="default: one for each mix of tensor types")
    parser.add_argument("--expert", type=int, metavar="E", help="default: the first and the last")
    add_setting(parser.add_argument, declarations(Settings)["direct_io"])
    parser.set_defaults(direct_io=True)
    cuda = parser.add_argument_group("CUDA, without a model")
    cuda.add_argument(
        "--devices",
        metavar="LIST",
        help="check these GPUs, as in cuda:0,cuda:1 or auto, and print a report",
    )
    cuda.add_argument(
        "--compile",
        type=_architectures,
        metavar="LIST",
        help="build every kernel, as in sm_75,sm_86,sm_90; needs no GPU",
    )


def _architectures(text: str) -> list[int]:
    numbers = []
    for name in text.replace(",", " ").replace(";", " ").split() or [text]:
        if not (match := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", name.lower(), re.ASCII)):
            raise ArgumentTypeError(f"{name[:40]!r} is not an architecture. Write, say, sm_75,sm_86,sm_90")
        numbers.append(int(match[1] + match[2]))
    return list(dict.fromkeys(numbers))
