"""These chat templates serve files that carry none, as Ollama's often do, or a wrong one.

They write plain chats as the family's own template does. None has a place for tools.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pipe.errors import InputError
from pipe.text.tokenizer.tokenizer import Tokenizer

Turns = Sequence[tuple[str, str]]  # role, text

_ALPACA_PREAMBLE = (
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request."
)


_BOS, _CONTENT, _TRIMMED = "{{ bos_token }}", "{{ m.content }}", "{{ m.content | trim }}"
_INSTRUCTS = "m.role in ('system', 'developer')"


@dataclass(frozen=True)
class BuiltinTemplate:
    """This is a chat template that comes with pipe."""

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
    """Returns a chat in one of Mistral's formats.

    Where `forms` has none for a system message, that goes into the next of the user's.
    """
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


def _turns(turn: str, opening: str, start: str = "") -> str:
    """Returns the Jinja text of a format of plain turns.

    `turn` is written for each message `m`, and `opening` before the answer.
    """
    return (
        "{% set thinks = enable_thinking is not defined or enable_thinking %}"
        + f"{start}{{% for m in messages %}}{turn}{{% endfor %}}"
        + f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


def _with_headers(before: str, after: str, end: str, content: str, start: str = "") -> str:
    return _turns(f"{before}{{{{ m.role }}}}{after}{content}{end}", f"{before}assistant{after}", start)


_HARMONY = _turns(
    start="<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
    "Knowledge cutoff: 2024-06\nCurrent date: {{ strftime_now('%Y-%m-%d') }}\n\n"
    "Reasoning: {{ reasoning_effort | default('medium') }}\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>",
    turn=f"{{% if {_INSTRUCTS} %}}<|start|>developer<|message|># Instructions\n\n{_CONTENT}\n\n"
    "{% elif m.role == 'assistant' %}{% if m.thinking and loop.last and not add_generation_prompt %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    f"<|start|>assistant<|channel|>final<|message|>{_CONTENT}"
    f"{{% else %}}<|start|>user<|message|>{_CONTENT}{{% endif %}}<|end|>",
    opening="<|start|>assistant",
)
# Thinking is switched on at the start of the system turn, which is there for that alone if need be.
_GEMMA4 = _turns(
    start=_BOS,
    turn=f"{{% set instructs = {_INSTRUCTS} %}}"
    "{% if loop.first and thinks %}<|turn>system\n<|think|>\n"
    "{{ '' if instructs else '<turn|>\\n' }}{% endif %}"
    "{% if not (loop.first and thinks and instructs) %}"
    "<|turn>{{ 'system' if instructs else 'model' if m.role == 'assistant' else m.role }}\n{% endif %}"
    f"{_TRIMMED}<turn|>\n",
    opening="<|turn>model\n{{ '' if thinks else '<|channel>thought\\n<channel|>' }}",
)
# It has no system turn: such a message opens the user's next one.
_GEMMA3 = _turns(
    start=_BOS,
    turn="{% if loop.first or loop.previtem.role not in ('system', 'developer') %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{% endif %}"
    f"{{% if {_INSTRUCTS} and not loop.last %}}{_CONTENT}\n\n"
    f"{{% else %}}{_TRIMMED}<end_of_turn>\n{{% endif %}}",
    opening="<start_of_turn>model\n",
)
_MISTRAL = _turns(
    start=_BOS,
    turn=f"{{% if {_INSTRUCTS} %}}[SYSTEM_PROMPT]{_CONTENT}[/SYSTEM_PROMPT]"
    f"{{% elif m.role == 'assistant' %}}{_CONTENT}{{{{ eos_token }}}}"
    f"{{% else %}}[INST]{_CONTENT}[/INST]{{% endif %}}",
    opening="",
)
_GLM = _turns(
    start="[gMASK]<sop>",
    turn="<|{{ m.role }}|>{{ '</think>' + m.content | trim if m.role == 'assistant' else m.content }}",
    opening="<|assistant|>{{ '<think>' if thinks else '</think>' }}",
)
_QWEN3 = _turns(
    turn=f"<|im_start|>{{{{ m.role }}}}\n{_CONTENT}<|im_end|>\n",
    opening="<|im_start|>assistant\n{{ '' if thinks else '<think>\\n\\n</think>\\n\\n' }}",
)
_LLAMA3 = _with_headers("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", _TRIMMED, _BOS)
_LLAMA4 = _with_headers("<|header_start|>", "<|header_end|>\n\n", "<|eot|>", _CONTENT, _BOS)
_GRANITE = _with_headers("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>\n", _CONTENT)

# The first family whose markers are all in the vocabulary is taken.
_FAMILIES = (
    ("gpt-oss", {"<|start|>", "<|channel|>", "<|return|>"}, _HARMONY),
    ("Gemma 4", {"<|turn>", "<|think|>"}, _GEMMA4),
    ("Gemma 3", {"<start_of_turn>", "<end_of_turn>"}, _GEMMA3),
    ("GLM-4.7", {"[gMASK]", "<|observation|>", "<think>"}, _GLM),
    ("Qwen 3", {"<|im_start|>", "<think>"}, _QWEN3),
    ("Mistral 3", {"[SYSTEM_PROMPT]", "[INST]", "<SPECIAL_999>"}, _MISTRAL),  # the last marks Tekken
    ("Llama 4", {"<|header_start|>", "<|eot|>"}, _LLAMA4),
    ("Granite", {"<|start_of_role|>", "<|end_of_text|>"}, _GRANITE),
    ("Llama 3", {"<|start_header_id|>", "<|eot_id|>"}, _LLAMA3),
)


def usual_template(tokenizer: Tokenizer) -> tuple[str, str] | None:
    """Returns the name and Jinja text of a vocabulary's family.

    It returns None for plain ChatML, and for a vocabulary that is not known.
    """
    known = {*tokenizer.control.values(), *tokenizer.user_defined.values()}
    if "<|im_start|>" in known and "<think>" not in known:  # as when Hermes adds ChatML to Llama 3
        return None
    return next(((name, source) for name, markers, source in _FAMILIES if markers <= known), None)
