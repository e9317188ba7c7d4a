"""This module checks a file's tokens, and gives them the roles that llama.cpp gives them."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from pipe.errors import InputError

if TYPE_CHECKING:
    from pipe.formats.checkpoint import Checkpoint

PREFIX = "tokenizer.ggml."
MAX_TOKENS = 1 << 21
MAX_LISTED = 256  # of suppressed tokens, and of EOS tokens


class Kind(IntEnum):
    """These are the values of `tokenizer.ggml.token_type`."""

    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# Files seldom declare every token that ends an answer, so these are recognized by spelling.
_STOP_SPELLINGS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "[e~["),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
_GEMMA_TURN_ENDS = {"<end_of_turn>", "<turn|>"}  # where these are, </s> is the HTML tag
_GLM_STOPS = {"<|user|>", "<|observation|>"}

# Fill-in-the-middle markers: the keys that declare one, then its spellings where none does.
_INFILL_SECTIONS: dict[tuple[str, ...], str] = {
    ("fim_pre", "prefix"): "<|fim_prefix|> <fim_prefix> <fim-prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    ("fim_suf", "suffix"): "<|fim_suffix|> <fim_suffix> <fim-suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    ("fim_mid", "middle"): "<|fim_middle|> <fim_middle> <fim-middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
}
_INFILL_ENDS = {
    ("fim_pad",): "<|fim_pad|> <fim_pad> <fim-pad> <PAD> [PAD]",
    ("fim_rep",): "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ("fim_sep",): "<|file_sep|>",
}

# The harmony format's framing must reach whoever parses the answer.
_ALWAYS_SHOWN = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
# So must Gemma 4's, which Ollama's files call control tokens.
_GEMMA4_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')


class Vocabulary:
    """A vocabulary is a file's tokens, with their kinds and roles."""

    def __init__(self, checkpoint: Checkpoint, *, default_bos: int | None, default_eos: int | None) -> None:
        self._checkpoint = checkpoint
        self.texts: list[str] = self.array("tokens", {str})
        if not 0 < len(self.texts) <= MAX_TOKENS:
            raise self.fault(f"has {len(self.texts):,} tokens; 1 to {MAX_TOKENS:,} are supported")
        if "" in self.texts:
            self.texts = [text or f"[EMPTY_{token}]" for token, text in enumerate(self.texts)]
        self.ids = {text: token for token, text in enumerate(self.texts)}
        if len(self.ids) != len(self.texts):
            repeated = next(text for token, text in enumerate(self.texts) if self.ids[text] != token)
            raise self.fault(f"lists the token {repeated[:80]!r} twice")

        kinds = self.per_token("token_type", {int}, Kind.NORMAL)
        if not set(kinds) <= set(Kind):
            raise self.fault(f"has the unknown token type {min(set(kinds) - set(Kind))}")
        self.kinds = bytearray(kinds)

        self.bos = self._declared("bos", default_bos)
        self.eos = self._declared("eos", default_eos)
        self.infill: dict[str, int] = {}  # the markers that it has, by roles such as fim_pre
        self.stop_tokens = self._assign_roles()
        self.suppressed = self._listed("suppress_tokens")  # never generated: the placeholders of images

    def fault(self, problem: str) -> InputError:
        return InputError(f"{self._checkpoint.path}: the vocabulary {problem}")

    def of_kinds(self, kinds: Collection[Kind]) -> dict[int, str]:
        found = re.finditer(b"[%b]" % bytes(kinds), self.kinds)
        return {match.start(): self.texts[match.start()] for match in found}

    def array(self, name: str, types: Collection[type]) -> list[Any]:
        stored = self._checkpoint.metadata.get(PREFIX + name)
        if stored is None:
            raise self.fault(f"has no {PREFIX}{name}")
        if not isinstance(stored, str | bytes) and hasattr(stored, "__len__"):
            values = stored.tolist() if hasattr(stored, "tolist") else list(stored)
            if set(map(type, values)).issubset(types):
                return values
        wanted = " or ".join(sorted(kind.__name__ for kind in types))
        raise self.fault(f"needs {PREFIX}{name} to be an array of {wanted}")

    def per_token(self, name: str, types: Collection[type], default: object) -> list[Any]:
        if PREFIX + name not in self._checkpoint.metadata:
            return [default] * len(self.texts)
        values = self.array(name, types)
        if len(values) != len(self.texts):
            raise self.fault(f"has {len(self.texts):,} tokens but {len(values):,} entries in {PREFIX}{name}")
        return values

    def _declared(self, role: str, default: int | None = None) -> int | None:
        key = f"{PREFIX}{role}_token_id"
        if (token := self._checkpoint.integer(key, None)) is not None:
            if 0 <= token < len(self.texts):
                return token
            problem = self.fault(f"has {len(self.texts):,} tokens, but {key} is {token}")
            logging.getLogger("pipe").warning("%s, so that key is ignored", problem)
        return default if default is not None and default < len(self.texts) else None

    def _listed(self, name: str) -> list[int]:
        listed = self.array(name, {int}) if PREFIX + name in self._checkpoint.metadata else []
        if len(listed) > MAX_LISTED:
            raise self.fault(f"has {len(listed):,} entries in {PREFIX}{name}; the limit is {MAX_LISTED}")
        return [token for token in listed if 0 <= token < len(self.texts)]

    def _mark(self, kind: Kind, spellings: Collection[str]) -> list[int]:
        tokens = [self.ids[text] for text in spellings if text in self.ids]
        for token in tokens:
            self.kinds[token] = kind
        return tokens

    def _infill_marker(self, roles: tuple[str, ...], spellings: str) -> list[int]:
        declared = [token for role in roles if (token := self._declared(role)) is not None]
        spelled = [text for text in spellings.split() if text in self.ids]
        if tokens := declared or self._mark(Kind.CONTROL, spelled[:1]):
            self.infill[roles[0]] = tokens[0]
        return tokens

    def _assign_roles(self) -> frozenset[int]:
        """Corrects the kinds of well-known markers, and returns the tokens that end generation."""
        known = self.ids.keys()
        html = {"</s>"} if known & _GEMMA_TURN_ENDS else set()
        stops = set(self._mark(Kind.CONTROL, set(_STOP_SPELLINGS) - html))
        declared = (self.eos, self._declared("eot"), self._declared("eom"), *self._listed("eos_token_ids"))
        stops.update(token for token in declared if token is not None)
        for roles, spellings in _INFILL_SECTIONS.items():
            self._infill_marker(roles, spellings)
        for roles, spellings in _INFILL_ENDS.items():
            stops.update(self._infill_marker(roles, spellings))
        self._mark(Kind.USER_DEFINED, _ALWAYS_SHOWN)

        if known & {"<|call|>", "<|calls|>"} and known & {"<|return|>", "<|flush|>"}:
            # In harmony and its relatives, <|end|> closes one message of a longer answer.
            stops.difference_update(self._mark(Kind.USER_DEFINED, ["<|end|>"]))
        if known >= _GLM_STOPS:
            # GLM has no end of turn: it stops by opening the next speaker's.
            stops.update(self._mark(Kind.CONTROL, _GLM_STOPS))
        if "<|tool_response>" in known:
            self._mark(Kind.NORMAL, html)
            self._mark(Kind.USER_DEFINED, _GEMMA4_SHOWN)
            self._mark(Kind.BYTE, [f"<0x{byte:02X}>" for byte in range(256)])  # plain text in Ollama's files
        return frozenset(stops)
