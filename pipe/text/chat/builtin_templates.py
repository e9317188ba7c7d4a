"""Chat formats for files that carry no template, or a wrong one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pipe.errors import InputError

Turns = Sequence[tuple[str, str]]  # role, text

_ALPACA_PREAMBLE = (
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request."
)


@dataclass(frozen=True)
class BuiltinTemplate:
    # From the turns, whether to open the assistant's turn, and the text of EOS.
    write: Callable[[Turns, bool, str], str]
    # What a model writes, other than EOS, when its turn is over.
    end_of_turn: str


def _chatml(turns: Turns, open_answer: bool, eos: str) -> str:
    history = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return history + ("<|im_start|>assistant\n" if open_answer else "")


def _alpaca(turns: Turns, open_answer: bool, eos: str) -> str:
    forms = {
        "system": "{text}\n\n",
        "user": "### Instruction:\n{text}\n\n",
        "assistant": "### Response:\n{text}{eos}\n\n",
    }
    if turns[0][0] != "system":
        turns = [("system", _ALPACA_PREAMBLE), *turns]
    _check_roles("alpaca", turns)
    history = "".join(forms[role].format(text=text, eos=eos) for role, text in turns)
    return history + ("### Response:\n" if open_answer else "")


def _llama2(turns: Turns, open_answer: bool, eos: str) -> str:
    _check_roles("llama2", turns)
    parts = []
    previous_role = None
    for role, text in turns:
        if role == "assistant":
            parts.append(f" {text}{eos or '</s>'}")
        else:
            # A system message shares its brackets with the user's message after it.
            opening = "" if previous_role == "system" else "[INST] "
            parts.append(
                opening + (f"<<SYS>>\n{text}\n<</SYS>>\n\n" if role == "system" else f"{text} [/INST]")
            )
        previous_role = role
    return "".join(parts)


def _mistral(forms: dict[str, str], turns: Turns, open_answer: bool, eos: str) -> str:
    """Where `forms` has none for a system message, that goes into the next of the user's."""
    _check_roles("mistral", turns)
    parts, waiting = [], ""
    for role, text in turns:
        if role not in forms:
            waiting += f"{text}\n\n"
            continue
        if role == "user":
            text = waiting + text
        elif waiting:
            parts.append(forms["user"].format(waiting))
        parts.append(forms[role].format(text) + ((eos or "</s>") if role == "assistant" else ""))
        waiting = ""
    return "".join(parts) + (forms["user"].format(waiting) if waiting else "")


def _mistral_template(**forms: str) -> BuiltinTemplate:
    return BuiltinTemplate(partial(_mistral, forms), "</s>")


def _check_roles(name: str, turns: Turns) -> None:
    for role, _ in turns:
        if role not in ("system", "user", "assistant"):
            raise InputError(f"the {name} template has no role {role[:80]!r}; use system, user or assistant")


BUILTIN_TEMPLATES = {
    "alpaca": BuiltinTemplate(_alpaca, "### Instruction:"),
    "chatml": BuiltinTemplate(_chatml, "<|im_end|>"),
    "llama2": BuiltinTemplate(_llama2, "</s>"),
    "mistral-v1": _mistral_template(user=" [INST] {} [/INST]", assistant=" {}"),
    "mistral-v3": _mistral_template(user="[INST] {}[/INST]", assistant=" {}"),
    "mistral-v3-tekken": _mistral_template(user="[INST]{}[/INST]", assistant="{}"),
    "mistral-v7": _mistral_template(
        system="[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]", user="[INST] {}[/INST]", assistant=" {}"
    ),
    "mistral-v7-tekken": _mistral_template(
        system="[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", user="[INST]{}[/INST]", assistant="{}"
    ),
}
