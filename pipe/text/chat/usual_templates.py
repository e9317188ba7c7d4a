"""Chat templates for files that carry none, as Ollama's often do, chosen by the vocabulary's markers.

They write plain chats as the family's own template does. None has a place for tools.
"""

from pipe.text.tokenizer.tokenizer import Tokenizer


def _turns(turn: str, opening: str, start: str = "") -> str:
    """`turn` is written for each message `m`, and `opening` before the answer."""
    return (
        "{% set thinks = enable_thinking is not defined or enable_thinking %}"
        + f"{start}{{% for m in messages %}}{turn}{{% endfor %}}"
        + f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


def _with_headers(before: str, after: str, end: str, content: str, start: str = "") -> str:
    return _turns(f"{before}{{{{ m.role }}}}{after}{content}{end}", f"{before}assistant{after}", start)


_BOS, _CONTENT, _TRIMMED = "{{ bos_token }}", "{{ m.content }}", "{{ m.content | trim }}"
_INSTRUCTS = "m.role in ('system', 'developer')"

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
    ("GLM-4.7", {"[gMASK]", "<|observation|>", "<think>"}, _GLM),
    ("Qwen 3", {"<|im_start|>", "<think>"}, _QWEN3),
    ("Llama 4", {"<|header_start|>", "<|eot|>"}, _LLAMA4),
    ("Granite", {"<|start_of_role|>", "<|end_of_text|>"}, _GRANITE),
    ("Llama 3", {"<|start_header_id|>", "<|eot_id|>"}, _LLAMA3),
)


def usual_template(tokenizer: Tokenizer) -> tuple[str, str] | None:
    """The family's name and its Jinja text. None for plain ChatML, and for a vocabulary that is not known."""
    known = {*tokenizer.control.values(), *tokenizer.user_defined.values()}
    if "<|im_start|>" in known and "<think>" not in known:  # as when Hermes adds ChatML to Llama 3
        return None
    return next(((name, source) for name, markers, source in _FAMILIES if markers <= known), None)
