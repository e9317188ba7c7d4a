"""This handles request fields that pipe lacks or spells otherwise."""

import json
import logging
import threading
from collections.abc import Iterable
from typing import Any

from launch.server.api.samplers import is_switched_off
from launch.server.wire import Json
from pipe.errors import InputError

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
    # SillyTavern sends its blank schema box along with a grammar.
    if fields.get("json_schema") == {} and "grammar" in fields:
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
