"""This module names the pre-tokenizer of a byte-level tokenizer.json as llama.cpp does.

A GGUF file holds only this name, so it must stand for exactly the steps that tokenizer.json lists.
"""

import json
from pathlib import Path
from typing import Any

from pipe.errors import InputError

_GPT2_WORDS = "the words of GPT-2"
_DIGITS = "single digits"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_LING = (
    rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}+" + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)


def _cut_at_capitals(rest: str, ending: str = "", without: str = "") -> str:
    upper, lower = (f"{letters[:-1]}{without}]" for letters in (_UPPER, _LOWER))
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}|{rest}|{_SPACES}"


_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_TEKKEN = _cut_at_capitals(r"\p{N}|" + _SYMBOLS + r"[\r\n/]*")
_GPT4O = _cut_at_capitals(r"\p{N}{1,3}|" + _SYMBOLS + r"[\r\n/]*", f"{_CONTRACTION}?")
_KIMI = r"[\p{Han}]+|" + _cut_at_capitals(
    r"\p{N}{1,3}|" + _SYMBOLS + r"[\r\n]*", f"{_CONTRACTION}?", without=r"&&[^\p{Han}]"
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    r" ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
# The start of a list of every cased letter, which stands for the whole list.
_CASED_LETTERS = "\\s?[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba"
_DEEPSEEK_V2 = (
    r"[\r\n]",
    _CASED_LETTERS,
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    _DIGITS,
)

# By the splits in order, and whether a word found in the vocabulary skips the merges. Names of one entry
# split alike. The last two come from tiktoken, and llama.cpp has one name for either setting.
_NAMES: dict[tuple[tuple[str, ...], bool], tuple[str, ...]] = {
    ((_GPT2_WORDS,), False): ("gpt-2",),
    ((_DIGITS, _GPT2_WORDS), False): ("smollm",),
    ((_LLAMA3,), True): ("llama-bpe", "glm4"),
    ((_LLAMA3,), False): ("smaug-bpe", "dbrx"),
    ((_QWEN2,), False): ("qwen2", "bailingmoe2"),
    ((_QWEN35,), False): ("qwen35",),
    ((_LING,), False): ("bailingmoe2",),
    ((_TEKKEN,), True): ("tekken",),
    (_DEEPSEEK_V2, False): ("deepseek-llm",),
    (_DEEPSEEK_V3, False): ("deepseek-v3",),
    **{((_GPT4O,), skips): ("gpt-4o", "llama4") for skips in (False, True)},
    **{((_KIMI,), skips): ("kimi-k2",) for skips in (False, True)},
}


def steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Returns the parts of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    (parts,) = (value for key, value in component.items() if key != "type")
    return [step for part in parts for step in steps(part)]


def pretokenizer_name(path: Path, tokenizer: dict[str, Any], preferred: str | None = None) -> str:
    splits: list[str] = []
    for step in steps(tokenizer["pre_tokenizer"]):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits_words}:
                splits += [_GPT2_WORDS] * splits_words
            case {"type": "Digits", "individual_digits": True}:
                splits.append(_DIGITS)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                escaped = pattern.replace("\r", r"\r").replace("\n", r"\n")
                splits.append(_CASED_LETTERS if pattern.startswith(_CASED_LETTERS) else escaped)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
                splits.append(pattern)  # the same, since each known pattern matches every character
            case _:
                splits.append("unknown")
    names = _NAMES.get((tuple(splits), tokenizer["model"]["ignore_merges"]))
    if names is None:
        raise InputError(
            f"{path}: unknown pre-tokenizer {json.dumps(tokenizer['pre_tokenizer'])[:400]}; "
            f"supported: {', '.join(sorted({name for names in _NAMES.values() for name in names}))}"
        )
    # GGUF has no normalizers. NFC passes, as it does in llama.cpp: it leaves nearly all text as it is.
    for step in steps(tokenizer["normalizer"]):
        if step["type"] != "NFC":
            raise InputError(f"{path}: the normalizer {step['type']} is not supported")
    return preferred if preferred and preferred in names else names[0]
