"""These are llama.cpp's LLAMA_ARG_* variables, which stand in for flags that the command line leaves out."""

import re
from argparse import Action, BooleanOptionalAction
from collections.abc import Collection, Iterator, Mapping

from pipe.errors import InputError
from pipe.settings import Settings
from pipe.settings.declaration import all_declarations
from pipe.settings.manual import Manual
from pipe.settings.parsers import SWITCH_WORDS
from pipe.settings.sampling import SamplingParams

PREFIX = "LLAMA_ARG_"

_DECLARED = [
    (name, flag.spellings[-1], declared.default)
    for declared in (*all_declarations(Settings), *all_declarations(SamplingParams))
    for flag in declared.flags
    for name in flag.env.split()
]
# Of the flags that are no settings, these have a variable that spells their name.
_PLAIN = """ALIAS API_KEY_FILE CHAT_TEMPLATE CHAT_TEMPLATE_FILE CHAT_TEMPLATE_KWARGS CORS_ORIGINS HF_FILE
    HF_REPO HOST LOAD_MODE LOG_FILE MODEL N_PREDICT OFFLINE PORT PREFILL_ASSISTANT REASONING
    REASONING_EFFORT REASONING_PRESERVE"""
# A variable's name -> its flag.
FLAGS = {
    **{name: flag for name, flag, _ in _DECLARED},
    **{name: "--" + name.lower().replace("_", "-") for name in _PLAIN.split()},
    "ENDPOINT_METRICS": "--metrics",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
}
_NEGATIONS = {
    *(f"NO_{name}" for name, _, default in _DECLARED if default is True),
    "NO_PREFILL_ASSISTANT",
    "NO_REASONING_PRESERVE",
}

_BY_HAND = " ".join(flag.spellings[-1] for declared in all_declarations(Manual) for flag in declared.flags)
# Flags that are typed -> the other flags whose variables they overrule.
_OVERRULED = {
    "--model": "--hf-repo --hf-file",
    "--hf-repo": "--model --hf-file",
    "--hf-file": "--model",
    "--plan": f"--model --hf-repo --hf-file --device {_BY_HAND}",
    "--rules": _BY_HAND,
    "--update": "--offline",
    "--chat-template --chat-template-file --raw": "--chat-template --chat-template-file",
    "--rope-scale --rope-freq-scale": "--rope-scale --rope-freq-scale",
    "--model-draft --spec-draft-hf": "--model-draft --spec-draft-hf",
}
_PROTECTS = re.compile("SSL|TLS|API_?KEY|API_PREFIX|CORS_METHODS|CORS_HEADERS")
_NAMES_A_MODEL = ("MODEL_URL", "DOCKER_REPO", "MODELS_DIR", "MODELS_PRESET")
_READ_ELSEWHERE = ("API_KEY",)


def words_from(
    environment: Mapping[str, str], actions: Mapping[str, Action], typed: Collection[Action]
) -> Iterator[tuple[str, str]]:
    """Yields each variable that applies to a command with these `actions`, and the word it stands for."""
    settled = set(typed)
    for flags, others in _OVERRULED.items():
        if any(actions.get(flag) in typed for flag in flags.split()):
            settled |= {actions[flag] for flag in others.split() if flag in actions}
    # The first match places a tensor, so -ot comes before --cpu-moe, which matches all experts.
    for name, flag in sorted(FLAGS.items(), key=lambda item: item[0] != "OVERRIDE_TENSOR"):
        if (action := actions.get(flag)) is None or action in settled:
            continue
        variable, opposite = PREFIX + name, f"{PREFIX}NO_{name}"
        negated = isinstance(action, BooleanOptionalAction) and f"--no-{flag[2:]}"
        value = environment.get(variable)
        if negated and opposite in environment:  # whatever its value, as in llama.cpp
            yield opposite, negated
        elif value == "" and _PROTECTS.search(name):
            raise InputError(f"{variable} is empty; unset it, or name a file of keys")
        elif not value:  # as a compose file leaves what it was not given
            continue
        elif action.nargs != 0:
            yield variable, f"{flag}={value}"
        elif (on := SWITCH_WORDS.get(value.strip().lower())) is None:
            raise InputError(f"{variable} must be 1, true, on or enabled, or 0, false, off or disabled")
        elif on:
            yield variable, flag
        elif negated:
            yield variable, negated


def unread(environment: Mapping[str, str], *, serves: bool, has_model: bool) -> list[str]:
    """Returns the variables that stand for no flag of pipe, unless it would do harm to go on without one."""
    known = {*FLAGS, *_READ_ELSEWHERE, *_NEGATIONS}
    names = sorted(name.removeprefix(PREFIX) for name in environment if name.startswith(PREFIX))
    others = [name for name in names if name not in known and environment[PREFIX + name]]
    for name in others:
        if serves and _PROTECTS.search(name):
            raise InputError(
                f"{PREFIX}{name} asks for protection that pipe lacks. "
                "Put a proxy that gives it before the server, and unset the variable"
            )
        if not has_model and name in _NAMES_A_MODEL:
            raise InputError(f"{PREFIX}{name} is not supported: name a MODEL, as a file or a hub name")
    return [PREFIX + name for name in others]
