"""This module reads the added tokens, and the ids that begin, end and pad a text.

Several files may state them.
"""

import re
from pathlib import Path
from typing import Any

from pipe.errors import InputError
from pipe.formats.conversion.families.family import Family
from pipe.formats.conversion.pretokenizers import steps
from pipe.formats.io.json_files import read_settings

# transformers' name for a role, and GGUF's (with its spelling).
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# Like llama.cpp, count these as control tokens even where a model forgets to mark them.
_CONTROL_FORM = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")


def added_tokens(folder: Path, tokenizer: dict[str, Any] | None) -> dict[int, tuple[str, bool]]:
    """Returns by id each added token's text, and whether it is a control token."""
    listed = read_settings(folder / "added_tokens.json", optional=True)
    added = {listed.integer(text): (text, False) for text in listed.metadata}
    decoder = read_settings(folder / "tokenizer_config.json", optional=True).section("added_tokens_decoder")
    for key in decoder.metadata:
        if not re.fullmatch("[0-9]{1,10}", key):
            raise InputError(f"{decoder.path}: {key!r} in added_tokens_decoder is not a token id")
        entry = decoder.section(key)
        added[int(key)] = entry.text("content"), entry.flag("special", False)
    for token in tokenizer["added_tokens"] if tokenizer else ():
        added[token["id"]] = token["content"], token["special"]
    if min(added, default=0) < 0:
        raise InputError(f"{listed.path}: a token id is negative")
    return {
        token_id: (text, special or bool(_CONTROL_FORM.fullmatch(text)))
        for token_id, (text, special) in added.items()
    }


def special_token_keys(
    folder: Path, tokenizer: dict[str, Any] | None, tokens: list[str], family: Family
) -> dict[str, Any]:
    """Returns the GGUF keys of the special tokens.

    The tokenizer's own files come first, then config.json, then what the family is known to use.
    """
    settings = read_settings(folder / "tokenizer_config.json", optional=True)
    older = read_settings(folder / "special_tokens_map.json", optional=True)
    ids = {text: token_id for token_id, text in enumerate(tokens)}
    keys: dict[str, Any] = {}
    for theirs, ours in _ROLES.items():
        candidates = [ids.get(_text(each.metadata.get(f"{theirs}_token"))) for each in (settings, older)]
        configured = family.config.metadata.get(f"{theirs}_token_id")
        candidates += configured if isinstance(configured, list) else [configured]
        if valid := [each for each in candidates if type(each) is int and 0 <= each < len(tokens)]:
            keys[f"{ours}_token_id"] = valid[0]
    for role, text in family.token_roles.items():
        if text in ids:
            keys.setdefault(f"{role}_token_id", ids[text])

    # transformers starts a text of a bare SentencePiece model with BOS.
    opens, closes = _wrapping(tokenizer) if tokenizer else ((folder / "tokenizer.model").exists(), False)
    keys["add_bos_token"] = settings.flag("add_bos_token", opens) and "bos_token_id" in keys
    keys["add_eos_token"] = settings.flag("add_eos_token", closes) and "eos_token_id" in keys
    return keys


def _text(entry: Any) -> Any:
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def _wrapping(tokenizer: dict[str, Any]) -> tuple[bool, bool]:
    """Says whether the post-processor puts a special token before a text, and after it."""
    for step in steps(tokenizer["post_processor"]):
        if step["type"] == "TemplateProcessing" and step["single"]:
            return "SpecialToken" in step["single"][0], "SpecialToken" in step["single"][-1]
    return False, False
