"""This module keeps special tokens that a conversation spells out from passing for the template's own."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from pipe.text.tokenizer.special import SpecialTokens

_ID_DIGITS = 7


class Escaper:
    """An escaper escapes the special tokens of one prompt.

    Each spelling passes through the template as a number, which no filter alters.
    """

    def __init__(self) -> None:
        self._prefix = str(10**19 + secrets.randbelow(9 * 10**19))
        self._spellings: dict[str, str] = {}

    def escape(self, value: Any, tokens: SpecialTokens) -> Any:
        """Returns a copy of JSON data, with placeholders for these tokens."""
        if isinstance(value, str):
            if tokens.initials.isdisjoint(value):
                return value
            parts = tokens.split(value)
            return "".join(
                part if isinstance(part, str) else self._placeholder(part, tokens) for part in parts
            )
        if isinstance(value, Mapping):
            return {self.escape(key, tokens): self.escape(item, tokens) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, tokens) for item in value]
        return value

    def unescape(self, text: str) -> str:
        if not self._spellings or self._prefix not in text:
            return text
        pattern = f"{self._prefix}[0-9]{{{_ID_DIGITS}}}"
        return re.sub(pattern, lambda match: self._spellings.get(match[0], ""), text)

    def _placeholder(self, token: int, tokens: SpecialTokens) -> str:
        number = f"{self._prefix}{token:0{_ID_DIGITS}}"
        self._spellings[number] = tokens.spellings[token]
        return number
