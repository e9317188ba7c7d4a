"""Placement by hand, in the words of llama.cpp and KTransformers."""

from argparse import ArgumentParser, ArgumentTypeError

from pipe.planning.manual.request import CpuMoe


def add_manual(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("placement by hand").add_argument
    add("-ts", "--tensor-split", metavar="N,N", help="each card's share of the layers")
    add(
        "-ngl",
        "--gpu-layers",
        "--n-gpu-layers",
        metavar="N|all|auto",
        help="put the last N layers on cards; the output counts as one",
    )
    # These three share a list, since their order matters.
    add(
        "-cmoe",
        "--cpu-moe",
        dest="overrides",
        action="append_const",
        const=CpuMoe(),
        help="keep all routed experts on the host",
    )
    add(
        "-ncmoe",
        "--n-cpu-moe",
        dest="overrides",
        action="append",
        type=_first_layers,
        metavar="N",
        help="keep those of the first N layers there",
    )
    add(
        "-ot",
        "--override-tensor",
        dest="overrides",
        action="append",
        metavar="REGEX=DEVICE",
        help="put the tensors that match on CPU, CUDA0, ...",
    )
    add("-sm", "--split-mode", metavar="layer|none", help="none uses one card alone")
    add("-mg", "--main-gpu", type=int, metavar="N", help="the card for -sm none")
    add("--rules", metavar="FILE", help="place the model as a KTransformers rule file does")


def _first_layers(text: str) -> CpuMoe:
    try:
        return CpuMoe(int(text))
    except ValueError:
        raise ArgumentTypeError(f"{text[:80]!r} is not a whole number") from None
