"""This handles request fields that pipe lacks or spells otherwise, and llama-server's `samplers`."""

import json
import logging
import threading
from collections.abc import Iterable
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

MAX_LOGGED_NAMES = 256

# Of two spellings in one request, the one on the right counts.
_SPELLINGS = {
    "max_tokens": "max_completion_tokens",
    "n_predict": "max_completion_tokens",
    "repetition_penalty": "repeat_penalty",
    "n_cmpl": "n",
    "thinking_budget_tokens": "reasoning_budget_tokens",
}
# These cannot change an answer, or are only hints.
_IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("id_slot", "n_cache_reuse", "n_keep", "n_discard", "backend_sampling", "verbose", "grammar_type"),
    *("t_max_prompt_ms", "sse_ping_interval", "reasoning_control"),
    # These only tune something that has to be off.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
}
# These would change the answer, unless they have one of the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "best_of"), (1,)),
    **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "n_indent"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(("adaptive_target", "reasoning_budget_tokens"), (-1,)),
    **dict.fromkeys(("echo", "post_sampling_probs", "grammar_lazy"), (False,)),
    **dict.fromkeys(("tools", "functions", "lora", "grammar_triggers", "preserved_tokens"), ([],)),
    **dict.fromkeys(("image_data", "reasoning_budget_end_tags"), ([],)),
    **dict.fromkeys(("suffix", "reasoning_budget_start_tag", "reasoning_budget_end_tag"), ("",)),
    **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
    "min_keep": (0, 1),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}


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


class UnknownFields:
    """This logs each ignored name once, so that a misspelt field can be found. Threads may share one."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def note(self, names: Iterable[str]) -> None:
        with self._lock:
            new = [name for name in dict.fromkeys(name[:80] for name in names) if name not in self._logged]
            new = new[: MAX_LOGGED_NAMES - len(self._logged)]
            self._logged.update(new)
            end = "; no further names will be logged" if len(self._logged) == MAX_LOGGED_NAMES else ""
        if new:
            listed = ", ".join(map(ascii, new))
            logging.getLogger("pipe").warning("ignoring request fields that are unknown: %s%s", listed, end)


def unify_spellings(given: Json) -> Json:
    """Returns the request with one name for each field.

    Null counts as absent. JSON has one kind of number, so 40.0 is 40.
    """
    fields = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in given.items()
        if value is not None
    }
    if type(seed := fields.get("seed")) is int and -(2**63) <= seed < -1:  # OpenAI's seeds have a sign
        fields["seed"] = seed + 2**64
    if (
        fields.get("json_schema") == {} and "grammar" in fields
    ):  # SillyTavern's blank box, sent with the other
        del fields["json_schema"]
    for name, meaning in _SPELLINGS.items():
        if name in fields:
            fields.setdefault(meaning, fields.pop(name))
    return fields


def is_known(name: str) -> bool:
    return name in _IGNORED or name in _NEUTRAL or name.partition(".")[0] == "speculative"


def require_harmless(name: str, request: Json) -> None:
    """Refuses a field that is not implemented, if its value would change the answer."""
    if name not in _NEUTRAL or is_switched_off(name, request):
        return
    value, neutral = request[name], _NEUTRAL[name]
    if not any(value == off and isinstance(value, bool) == isinstance(off, bool) for off in neutral):
        advice = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
        raise InputError(f"{name} is not supported; leave it out{advice}")
