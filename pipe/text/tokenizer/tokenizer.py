"""This module turns text into token ids and back, from a checkpoint's metadata alone."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from pipe.errors import InputError
from pipe.text.tokenizer.bpe import Algorithm, BytePairs, SentencePiece
from pipe.text.tokenizer.pretokenizers import IDENTIFYING_TOKENS, PRETOKENIZERS, PreTokenizer
from pipe.text.tokenizer.special import SpecialTokens
from pipe.text.tokenizer.vocabulary import PREFIX, Kind, Vocabulary
from pipe.units import format_size

if TYPE_CHECKING:
    from pipe.formats.checkpoint import Checkpoint

MAX_TEXT_BYTES = 8 << 20

_HIDDEN = (Kind.CONTROL, Kind.UNKNOWN)
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_QUICK_WORK = 50_000  # words, and bytes merged: about a fifth of a second
_PIECE_CHARACTERS = 1 << 13
_TOKENS_PER_CUT = 8  # a cut in a word disturbs only the merges beside it


class TooManyTokens(InputError):
    """A text has more tokens than the caller allows."""

    def __init__(self, counted: int, limit: float) -> None:
        super().__init__(f"the text has more tokens than the limit of {limit:,}")
        self.counted = counted


class Tokenizer:
    """A tokenizer encodes and decodes text for one vocabulary.

    `load_tokenizer` makes one. It holds no state between calls, so threads may share one.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        algorithm: Algorithm,
        *,
        adds_bos: bool,
        adds_space_prefix: bool = False,
        rstrip_tokens: Collection[int] = (),
    ) -> None:
        self.size: int = len(vocabulary.texts)
        self.bos: int | None = vocabulary.bos
        self.eos: int | None = vocabulary.eos
        self.stop_tokens: frozenset[int] = vocabulary.stop_tokens
        self.suppressed: list[int] = vocabulary.suppressed
        self.infill: dict[str, int] = vocabulary.infill
        self.adds_bos: bool = adds_bos
        self.adds_space_prefix: bool = adds_space_prefix
        self._vocabulary = vocabulary
        self._algorithm = algorithm
        self.control: dict[int, str] = vocabulary.of_kinds(_HIDDEN)
        self.user_defined: dict[int, str] = vocabulary.of_kinds([Kind.USER_DEFINED])
        self._user_defined = SpecialTokens(self.user_defined, rstrip_tokens)
        self._all_special = SpecialTokens(self.user_defined | self.control, rstrip_tokens)

    def encode(
        self,
        text: str,
        *,
        add_bos: bool = False,
        parse_special: bool = False,
        continues: bool = False,
        restore: Callable[[str], str] = str,
        at_most: float = math.inf,
    ) -> list[int]:
        """Returns a text's token ids.

        `add_bos` puts BOS first if the file asks for it and the text does not start with one.

        Control tokens spelled out in the text stay plain text unless `parse_special` is set. A text that
        `continues` another gets no space prefix. `restore` rewrites the text between special tokens.
        Past `at_most` tokens, encoding goes on only while that is quick, and then raises `TooManyTokens`.
        """
        _check_text(text)
        parts = (self._all_special if parse_special else self._user_defined).split(text)
        prefix = " " if self.adds_space_prefix and not continues else ""
        restored = (part if isinstance(part, int) else prefix + restore(part) for part in parts)
        tokens = self._tokens(restored, at_most)
        if add_bos and self.adds_bos and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return tokens

    def _tokens(self, parts: Iterable[str | int], at_most: float) -> list[int]:
        known_words: dict[str, list[int]] = {}
        tokens: list[int] = []
        work = 0
        for word in self._words(parts):
            work += 1
            if len(tokens) > at_most and work > _QUICK_WORK:
                raise TooManyTokens(len(tokens), at_most)
            if isinstance(word, int):
                tokens.append(word)
                continue
            if word not in known_words:
                if len(word) > _PIECE_CHARACTERS and len(tokens) + len(word.encode()) > at_most:
                    self._refuse_if_too_long(word, len(tokens), at_most)
                known_words[word] = self._algorithm.encode_word(word)
                work += len(word.encode())
            tokens += known_words[word]
        return tokens

    def _words(self, parts: Iterable[str | int]) -> Iterator[str | int]:
        for part in parts:
            yield from [part] if isinstance(part, int) else self._algorithm.split(part)

    def _refuse_if_too_long(self, word: str, counted: int, at_most: float) -> None:
        """Refuses a word that is sure to have too many tokens.

        Merging a very long word takes seconds, and cannot stop halfway. Counting it in pieces can.
        """
        encode = cache(self._algorithm.encode_word)
        for start in range(0, len(word), _PIECE_CHARACTERS):
            counted += len(encode(word[start : start + _PIECE_CHARACTERS])) - _TOKENS_PER_CUT
            if counted > at_most:
                raise TooManyTokens(counted, at_most)

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """Returns a token's bytes, which may be part of a character.

        Control tokens have none unless `special`.
        """
        if not 0 <= token < self.size:
            raise InputError(f"token id {token} is outside the vocabulary of {self.size:,} tokens")
        kind, text = self._vocabulary.kinds[token], self._vocabulary.texts[token]
        if kind == Kind.NORMAL:
            return self._algorithm.spell(text)
        if kind == Kind.BYTE:
            return bytes.fromhex(text[3:5]) if _BYTE_TOKEN.fullmatch(text) else self._algorithm.spell(text)
        if kind == Kind.USER_DEFINED or (special and kind in _HIDDEN):
            return text.encode()
        return b""

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """Returns the pieces joined, with nothing trimmed. Bytes that are not UTF-8 become U+FFFD."""
        return b"".join([self.piece(token, special=special) for token in tokens]).decode(errors="replace")


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    model = checkpoint.text(PREFIX + "model", "none")
    if model == "gemma4" or (model in ("gpt2", "llama") and checkpoint.text(PREFIX + "pre", "") == "gemma4"):
        return _load_gemma4(checkpoint)
    if model == "gpt2":
        return _load_byte_pairs(checkpoint)
    if model == "llama":
        return _load_sentencepiece(checkpoint)
    problem = (
        "has no tokenizer" if model in ("none", "no_vocab") else f"has the tokenizer model {model[:80]!r}"
    )
    raise InputError(
        f"{checkpoint.path} {problem}; supported: gpt2 (byte-level BPE), llama (SentencePiece), gemma4"
    )


def _load_byte_pairs(checkpoint: Checkpoint) -> Tokenizer:
    vocabulary = Vocabulary(checkpoint, default_bos=None, default_eos=None)
    pretokenizer = _choose_pretokenizer(checkpoint, vocabulary)
    adds_bos = _wants_bos(checkpoint, vocabulary, pretokenizer.adds_bos)
    return Tokenizer(vocabulary, BytePairs(vocabulary, pretokenizer), adds_bos=adds_bos)


def _load_sentencepiece(checkpoint: Checkpoint) -> Tokenizer:
    vocabulary = Vocabulary(checkpoint, default_bos=1, default_eos=2)
    rstrip_tokens: set[int] = set()
    # GGUF has no field for this habit of Phi-3's markers, so the model's name has to tell.
    if re.search("phi-?3", checkpoint.text("general.name", ""), re.IGNORECASE):
        exempt = ("<unk>", "<s>", "<|endoftext|>")
        rstrip_tokens = {token for text, token in vocabulary.ids.items() if text not in exempt}
    return Tokenizer(
        vocabulary,
        SentencePiece(vocabulary),
        adds_bos=_wants_bos(checkpoint, vocabulary, True),
        adds_space_prefix=checkpoint.flag(PREFIX + "add_space_prefix", True),
        rstrip_tokens=rstrip_tokens,
    )


def _load_gemma4(checkpoint: Checkpoint) -> Tokenizer:
    vocabulary = Vocabulary(checkpoint, default_bos=None, default_eos=None)
    # The model needs its BOS, although early files say that they want none.
    return Tokenizer(
        vocabulary, SentencePiece(vocabulary, by_merges=True), adds_bos=vocabulary.bos is not None
    )


def _choose_pretokenizer(checkpoint: Checkpoint, vocabulary: Vocabulary) -> PreTokenizer:
    name = checkpoint.text(PREFIX + "pre", "")
    if name in ("", "default"):  # Ollama's converter writes `default` for one that it does not know
        name = next(
            (name for name, (text, token) in IDENTIFYING_TOKENS if vocabulary.ids.get(text) == token), ""
        )
    if not name:
        logging.getLogger("pipe").warning(
            "%s names no pre-tokenizer, so llama.cpp's 'default' is used. The model may have been trained "
            "with another and answer worse; convert it again, or give --override-kv %spre=str:NAME.",
            checkpoint.path,
            PREFIX,
        )
        name = "default"
    if name not in PRETOKENIZERS:
        supported = ", ".join(sorted(PRETOKENIZERS))
        raise InputError(f"{checkpoint.path} has the pre-tokenizer {name[:80]!r}; supported: {supported}")
    return PRETOKENIZERS[name]


def _wants_bos(checkpoint: Checkpoint, vocabulary: Vocabulary, default: bool) -> bool:
    wanted = checkpoint.flag(PREFIX + "add_bos_token", default)
    if wanted and vocabulary.bos is None:
        raise vocabulary.fault(
            f"starts every text with BOS, but has no {PREFIX}bos_token_id; --override-kv can set it"
        )
    return wanted


def _check_text(text: str) -> None:
    try:
        too_long = len(text) > MAX_TEXT_BYTES or len(text.encode()) > MAX_TEXT_BYTES
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode: character {error.start:,} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}"
        ) from None
    if too_long:
        raise InputError(f"the text is longer than the tokenizer's limit of {format_size(MAX_TEXT_BYTES)}")
