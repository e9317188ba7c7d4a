"""From what a user typed to what it settles."""

from collections.abc import Sequence
from dataclasses import replace

from pipe.errors import InputError
from pipe.models.model import Model
from pipe.planning.hardware.devices import Device
from pipe.planning.manual.layers import ManualPlacement
from pipe.settings.manual import Manual


def pins_for(
    model: Model, manual: Manual, devices: Sequence[Device], free_bytes: Sequence[int]
) -> ManualPlacement:
    """`devices` are those of --devices, or all that were found; `free_bytes` has an entry for each."""
    pins = ManualPlacement()
    # Imported late, so that a plan without these flags loads neither YAML nor regex.
    if manual.rules:
        from pipe.planning.manual.ktransformers.placement import RulePlacement

        if replace(manual, rules=None).places_anything:
            raise InputError(
                "--rules places the whole model: leave out -ts, -ngl, -ot, --cpu-moe and the like"
            )
        pins = RulePlacement(model, manual.rules, devices, free_bytes).pins()
    elif manual.places_anything:
        from pipe.planning.manual.llama_cpp import FlagPlacement

        pins = FlagPlacement(model, manual, devices, free_bytes).pins()
    return replace(pins, warnings=manual.notes + pins.warnings)
