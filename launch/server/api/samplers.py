"""This reads llama-server's `samplers` field, which lists the samplers that are on, in their order."""

from dataclasses import replace
from itertools import combinations
from typing import Any

from launch.server.wire import Json
from pipe.errors import InputError
from pipe.settings.sampling import SamplingParams

# pipe's own, in the order in which it applies them, each with the values that turn it off.
_OFF: dict[str, Json] = {
    "penalties": {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "temperature": {"temperature": 1.0},
}
_COMMUTING = ({"top_k", "min_p"}, {"top_k", "temperature"})
# Those that pipe lacks, by the field that turns each on.
_LACKING = {
    "dry_multiplier": "dry",
    "xtc_probability": "xtc",
    "typical_p": "typ_p",
    "top_n_sigma": "top_n_sigma",
    "adaptive_target": "adaptive_p",
    "dynatemp_range": "temperature",
}
_LETTERS = {
    "e": "penalties",
    "k": "top_k",
    "p": "top_p",
    "m": "min_p",
    "t": "temperature",
    "d": "dry",
    "x": "xtc",
    "y": "typ_p",
    "s": "top_n_sigma",
    "a": "adaptive_p",
}
_ALIASES = {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typicalp": "typ_p"}
_NAMES = {name.replace("_", ""): name for name in _LETTERS.values()} | _ALIASES


def read_samplers(given: Any) -> list[str] | None:
    """Returns the samplers in a list of names or a string of letters.

    As in llama-server, those that are unknown are skipped.
    """
    if given is None:
        return None
    if isinstance(given, str):
        found = [_LETTERS.get(letter) for letter in dict.fromkeys(given)]
    elif isinstance(given, list) and all(isinstance(name, str) for name in given):
        found = [_NAMES.get(name.lower().replace("_", "").replace("-", "")) for name in given]
    else:
        raise InputError("samplers: should be a list of names, or a string of their letters")
    return [name for name in dict.fromkeys(found) if name]


def with_only(samplers: list[str], sampling: SamplingParams) -> SamplingParams:
    """Turns off all samplers but these. Their order is refused only where it would change the answer."""
    for name in _OFF.keys() - samplers:
        sampling = replace(sampling, **_OFF[name])
    order = list(_OFF)
    active = [name for name in samplers if name in _OFF and _is_on(name, sampling)]
    for first, second in combinations(active, 2):
        pair = {first, second}
        commute = pair in _COMMUTING or (sampling.temperature == 0 and "penalties" not in pair)
        if order.index(first) > order.index(second) and not commute:
            raise InputError(
                f"samplers: {first} comes before {second}, but the order is fixed as {', '.join(order)}"
            )
    return sampling


def is_switched_off(field: str, request: Json) -> bool:
    """Returns whether a lacking sampler's field is disabled by its value or by the rest of the request."""
    if field not in _LACKING:
        return False
    samplers, value = read_samplers(request.get("samplers")), request[field]
    if samplers is not None and _LACKING[field] not in samplers:
        return True
    if field == "dry_multiplier":
        return request.get("dry_penalty_last_n") == 0
    if field == "xtc_probability":
        value = request.get("xtc_threshold")
        return isinstance(value, int | float) and value > 0.5
    return isinstance(value, int | float) and (value > 1 if field == "typical_p" else value < 0)


def _is_on(name: str, sampling: SamplingParams) -> bool:
    return sampling.penalizes if name == "penalties" else sampling != replace(sampling, **_OFF[name])
