"""This turns what a user typed to place a model by hand into what that settles."""

from collections.abc import Sequence
from dataclasses import replace

from pipe.errors import InputError
from pipe.models.model import Model
from pipe.planning.hardware.devices import Device
from pipe.planning.manual.layers import ManualPlacement
from pipe.settings.manual import Manual


def resolve_manual(
    model: Model, manual: Manual, devices: Sequence[Device], free_bytes: Sequence[int]
) -> ManualPlacement:
    """Returns the stages and the offloaded experts that the flags or the rule file ask for.

    `devices` are those of --devices, or all that were found; `free_bytes` has an entry for each.
    """
    placement = ManualPlacement()
    # Imported late, so that a plan without these flags loads neither YAML nor regex.
    if manual.rules:
        from pipe.planning.manual.ktransformers.placement import RulePlacement

        if replace(manual, rules=None).places_anything:
            raise InputError(
                "--rules places the whole model: leave out -ts, -ngl, -ot, --cpu-moe and the like"
            )
        placement = RulePlacement(model, manual.rules, devices, free_bytes).resolve()
    elif manual.places_anything:
        from pipe.planning.manual.llama_cpp import FlagPlacement

        placement = FlagPlacement(model, manual, devices, free_bytes).resolve()
    return replace(placement, warnings=manual.notes + placement.warnings)
