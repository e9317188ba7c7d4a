"""These are a model's tensors by layer, and the stages that a user's flags or rules settle."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.gguf.scales import SCALES
from pipe.models.model import Model
from pipe.planning.hardware.devices import Device

HOST = -1  # a place is this, or an index into the devices
_MOST_RANGES_SHOWN = 6


def tensors_by_layer(model: Model) -> list[list[Tensor]]:
    """Returns each layer's tensors, but for the scales, which go wherever their matrices do."""
    layers: list[list[Tensor]] = [[] for _ in range(model.layer_count)]
    for name, tensor in model.checkpoint.tensors.items():
        if name.endswith(SCALES):
            continue
        if (found := re.match(r"blk\.(\d{1,9})\.", name)) and int(found[1]) < model.layer_count:
            layers[int(found[1])].append(tensor)
    return layers


def is_routed(tensor: Tensor) -> bool:
    return "_exps." in tensor.name


def gpus_among(devices: Sequence[Device]) -> list[int]:
    return [place for place, device in enumerate(devices) if device.name != "cpu"]


def place_name(place: int, devices: Sequence[Device]) -> str:
    return "cpu" if place == HOST else devices[place].name


def stages_from(
    places: Sequence[int], devices: Sequence[Device], source: str
) -> tuple[tuple[Device, range], ...]:
    """Groups the layers into stages. `places` has an entry for each layer."""
    host = next((device for device in devices if device.name == "cpu"), Device("cpu"))
    stages, first, taken = [], 0, set()
    for place, run in groupby(places):
        if place in taken:
            own = (layer for layer, other in enumerate(places) if other == place)
            raise InputError(
                f"{source} would put {describe_numbers('layer', own)} on {place_name(place, devices)}, "
                "but a device runs one unbroken range of layers"
            )
        taken.add(place)
        layers = range(first, first := first + len(list(run)))
        stages.append((host if place == HOST else devices[place], layers))
    return tuple(stages)


def describe_numbers(noun: str, given: Iterable[int]) -> str:
    """Returns a text such as "layers 0-3, 7"."""
    numbers = set(given)
    return f"{noun}{'s' if len(numbers) > 1 else ''} {describe_runs(numbers)}"


def describe_runs(given: Iterable[int]) -> str:
    numbers = sorted(given)
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(ranges) > _MOST_RANGES_SHOWN:
        ranges[_MOST_RANGES_SHOWN - 2 : -1] = ["..."]
    return ", ".join(ranges)


@dataclass(frozen=True)
class ManualPlacement:
    """This is what the flags or the rules settle. None leaves that part to the planner."""

    stages: tuple[tuple[Device, range], ...] | None = None  # in order, covering every layer once
    # Routed experts of these layers live on the host, and those of all other layers in their stages.
    host_experts: frozenset[int] | None = None
    warnings: tuple[str, ...] = ()
