"""llama.cpp's -ot, --cpu-moe and --n-cpu-moe: which tensor goes where."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.planning.hardware.devices import Device
from pipe.planning.manual.layers import HOST, cards_among
from pipe.planning.manual.patterns import Patterns, quoted
from pipe.planning.manual.request import CpuMoe

MAX_OVERRIDES = 1024
_ROUTED = r"\.ffn_\w+_exps\."


class Override(NamedTuple):
    source: str  # for messages
    pattern: str
    place: int


def read_overrides(
    given: Sequence[str | CpuMoe], devices: Sequence[Device], layer_count: int
) -> list[Override]:
    overrides = [override for flag in given for override in _read(flag, devices, layer_count)]
    if len(overrides) > MAX_OVERRIDES:
        raise InputError(f"-ot has {len(overrides):,} patterns; the limit is {MAX_OVERRIDES:,}")
    return overrides


def match_overrides(overrides: Sequence[Override], tensors: Collection[Tensor]) -> dict[str, Override]:
    """The first that matches, for each tensor that has one. A stack also goes by its names in the file."""
    patterns, matched = Patterns(), dict[str, Override]()

    def matches(pattern: str, tensor: Tensor) -> bool:
        spellings = {(tensor.name,), tensor.stored_names}
        return any(all(patterns.found(pattern, name, "-ot") for name in names) for names in spellings)

    for override in overrides:
        patterns.check(override.pattern, "-ot")
        for tensor in tensors:
            if tensor.name not in matched and matches(override.pattern, tensor):
                matched[tensor.name] = override
    return matched


def _read(flag: str | CpuMoe, devices: Sequence[Device], layer_count: int) -> Iterator[Override]:
    if isinstance(flag, str):
        # A comma inside braces is part of a count, as in \d{1,2}.
        entries = [entry.strip() for entry in re.split(r",(?!\d{0,9}\})", flag)]
        for entry in [entry for entry in entries if entry] or [""]:
            pattern, separator, device = entry.rpartition("=")
            if not separator:
                raise InputError(f"-ot {quoted(entry)}: write PATTERN=DEVICE, as in exps=CPU")
            yield Override(f"-ot {quoted(entry)}", pattern.strip(), _place(device.strip(), devices))
    elif flag.layers is None or flag.layers >= layer_count:
        yield Override("--cpu-moe" if flag.layers is None else f"--n-cpu-moe {flag.layers}", _ROUTED, HOST)
    elif flag.layers < 0:
        raise InputError(f"--n-cpu-moe must be 0 or more, not {flag.layers}")
    elif flag.layers:
        yield Override(
            f"--n-cpu-moe {flag.layers}", rf"^blk\.({'|'.join(map(str, range(flag.layers)))}){_ROUTED}", HOST
        )


def _place(name: str, devices: Sequence[Device]) -> int:
    places = {"CPU": HOST, "CUDA_HOST": HOST}
    for card in reversed(cards_among(devices)):
        places[devices[card].name.upper().replace(":", "")] = card
    if (place := places.get(name.upper().replace(":", ""))) is None:
        known = ", ".join(sorted(places.keys() - {"CUDA_HOST"}))
        raise InputError(f"-ot: {quoted(name)} is not one of the devices in use: {known}")
    return place
