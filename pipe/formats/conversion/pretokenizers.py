"""Naming the pre-tokenizer of a byte-level tokenizer.json as llama.cpp does.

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
_TEKKEN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)

# By the splits in order, and whether a word found in the vocabulary skips the merges.
_NAMES = {
    ((_GPT2_WORDS,), False): "gpt-2",
    ((_DIGITS, _GPT2_WORDS), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


def steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The parts of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    (parts,) = (value for key, value in component.items() if key != "type")
    return [step for part in parts for step in steps(part)]


def pretokenizer_name(path: Path, tokenizer: dict[str, Any]) -> str:
    splits: list[str] = []
    for step in steps(tokenizer["pre_tokenizer"]):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits_words}:
                splits += [_GPT2_WORDS] * splits_words
            case {"type": "Digits", "individual_digits": True}:
                splits.append(_DIGITS)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                splits.append(pattern)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
                splits.append(pattern)  # the same, since each known pattern matches every character
            case _:
                splits.append("unknown")
    name = _NAMES.get((tuple(splits), tokenizer["model"]["ignore_merges"]))
    if name is None:
        raise InputError(
            f"{path}: unknown pre-tokenizer {json.dumps(tokenizer['pre_tokenizer'])[:400]}; "
            f"supported: {', '.join(_NAMES.values())}"
        )
    # GGUF has no normalizers. NFC passes, as it does in llama.cpp: it leaves nearly all text as it is.
    for step in steps(tokenizer["normalizer"]):
        if step["type"] != "NFC":
            raise InputError(f"{path}: the normalizer {step['type']} is not supported")
    return name
