"""BPE over bytes or characters turns text into words, a word into tokens, and tokens back into bytes."""

import math
import re
from array import array
from collections.abc import Iterable, Mapping
from heapq import heappop, heappush
from typing import Protocol

from pipe.errors import InputError
from pipe.text.tokenizer.pretokenizers import PreTokenizer
from pipe.text.tokenizer.vocabulary import Kind, Vocabulary

_NO_MERGE = -1

SPACE_MARK = "▁"

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and number the others from U+0100.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_TO_LETTER = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE_BYTES)}
_LETTER_TO_BYTE = {chr(_BYTE_TO_LETTER.get(byte, byte)): byte for byte in range(256)}


def merge(word: str, ranks: Mapping[str, int], separator: str) -> list[str]:
    """Joins neighbouring symbols, lowest rank first and leftmost among equals, in O(n log n).

    The symbols start as single characters. A pair's key in `ranks` is `left + separator + right`.
    """
    length = len(word)
    # A symbol, and the pair that it opens, are known by the position of its first character.
    ends = array("i", range(1, length + 1))
    previous = array("i", range(-1, length))
    pair_ranks = array("i", [_NO_MERGE]) * length
    # A heap of ranks, and a heap of positions for each: on a long word, one big heap misses the cache.
    queue: list[int] = []
    waiting: dict[int, list[int]] = {}

    def offer(start: int, middle: int) -> None:
        key = word[start:middle] + separator + word[middle : ends[middle]]
        rank = pair_ranks[start] = ranks.get(key, _NO_MERGE)
        if rank in waiting:
            heappush(waiting[rank], start)
        elif rank != _NO_MERGE:
            waiting[rank] = [start]
            heappush(queue, rank)

    for start in range(length - 1):
        offer(start, start + 1)
    while queue:
        rank = queue[0]
        start = heappop(waiting[rank])
        if not waiting[rank]:
            del waiting[heappop(queue)]
        if pair_ranks[start] != rank:
            continue
        absorbed = ends[start]
        end = ends[start] = ends[absorbed]
        previous[end] = start
        pair_ranks[start] = pair_ranks[absorbed] = _NO_MERGE
        if end < length:
            offer(start, end)
        if start > 0:
            offer(previous[start], start)

    symbols = []
    start = 0
    while start < length:
        symbols.append(word[start : ends[start]])
        start = ends[start]
    return symbols


class Algorithm(Protocol):
    """An algorithm is one kind of BPE, as the tokenizer uses it."""

    def split(self, text: str) -> Iterable[str]:
        """Cuts text into words, which are encoded independently."""

    def encode_word(self, word: str) -> list[int]: ...

    def spell(self, text: str) -> bytes:
        """Returns the bytes that a normal token's text stands for."""


class BytePairs:
    """This is byte-level BPE, as in GPT-2."""

    def __init__(self, vocabulary: Vocabulary, pretokenizer: PreTokenizer) -> None:
        self._ids = vocabulary.ids
        self._pretokenizer = pretokenizer
        self._ranks = _ranks_of_merges(vocabulary)

    def split(self, text: str) -> Iterable[str]:
        return self._pretokenizer.split(text)

    def encode_word(self, word: str) -> list[int]:
        ids = self._ids
        letters = word.encode().decode("latin-1").translate(_BYTE_TO_LETTER)
        if self._pretokenizer.whole_words and letters in ids:
            return [ids[letters]]
        tokens = []
        for symbol in merge(letters, self._ranks, " "):
            if symbol in ids:
                tokens.append(ids[symbol])
            else:
                # Some vocabularies lack a few control bytes. llama.cpp skips those too.
                tokens += [ids[letter] for letter in symbol if letter in ids]
        return tokens

    def spell(self, text: str) -> bytes:
        try:
            return bytes([_LETTER_TO_BYTE[letter] for letter in text])
        except KeyError:
            # Tokens added after training are stored as plain text.
            return text.encode()


class SentencePiece:
    """This is SentencePiece's BPE over characters."""

    def __init__(self, vocabulary: Vocabulary, *, by_merges: bool = False) -> None:
        """Indexes a vocabulary.

        Gemma 4 goes `by_merges` in place of scores, and keeps line breaks apart from other text.
        """
        self._ids = vocabulary.ids
        self._by_merges = by_merges
        self._ranks = _ranks_of_merges(vocabulary) if by_merges else _ranks_of_scores(vocabulary)
        self._unknown = vocabulary.kinds.find(Kind.UNKNOWN)
        # SentencePiece has no words, but a cut before spaces changes nothing unless a token spans it.
        spanning = (text for text in vocabulary.texts if SPACE_MARK in text.lstrip(SPACE_MARK))
        joining = {last for text in spanning for last in re.findall("([^▁])▁", text)}
        breaks, letters = (r"\n+|", r"[^▁\n]*+") if by_merges else ("", "[^▁]*+")
        joined = f"(?:(?<=[{re.escape(''.join(joining))}])▁++{letters})*+" if joining else ""
        self._word = re.compile(f"{breaks}▁*+{letters}{joined}")

    def split(self, text: str) -> Iterable[str]:
        return (word[0] for word in self._word.finditer(text.replace(" ", SPACE_MARK)) if word[0])

    def encode_word(self, word: str) -> list[int]:
        if self._by_merges and word[0] == "\n" and word in self._ids:
            return [self._ids[word]]
        tokens = []
        for symbol in merge(word, self._ranks, " " if self._by_merges else ""):
            if symbol in self._ids:
                tokens.append(self._ids[symbol])
            else:
                tokens += self._fall_back(symbol)
        return tokens

    def spell(self, text: str) -> bytes:
        return text.replace(SPACE_MARK, " ").encode()

    def _fall_back(self, character: str) -> list[int]:
        byte_texts = [f"<0x{byte:02X}>" for byte in character.encode()]
        if all(text in self._ids for text in byte_texts):
            return [self._ids[text] for text in byte_texts]
        if self._unknown < 0:
            raise InputError(f"the model's vocabulary cannot spell {character!r}")
        return [self._unknown]


def _ranks_of_merges(vocabulary: Vocabulary) -> Mapping[str, int]:
    merges = vocabulary.array("merges", {str})
    if (malformed := next((pair for pair in merges if " " not in pair), None)) is not None:
        raise vocabulary.fault(f"has the merge {malformed[:80]!r}, which is not a pair")
    # Filled backwards, so that a repeated merge keeps its first rank.
    return dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))


def _ranks_of_scores(vocabulary: Vocabulary) -> Mapping[str, int]:
    scores = vocabulary.per_token("scores", {float, int}, 0.0)
    if any(map(math.isnan, scores)):
        raise vocabulary.fault("has a score that is not a number")
    rank_of_score = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
    return dict(zip(vocabulary.texts, map(rank_of_score.__getitem__, scores), strict=True))
