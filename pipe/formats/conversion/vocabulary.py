"""This module turns tokenizer.json, tokenizer.model or tiktoken.model into the tokenizer.ggml.* keys."""

import base64
import json
import re
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from pipe.errors import InputError
from pipe.formats.conversion.families.family import Family
from pipe.formats.conversion.pretokenizers import pretokenizer_name, steps
from pipe.formats.conversion.special_tokens import added_tokens, special_token_keys
from pipe.formats.io.files import decode_text, read_small_file
from pipe.formats.io.json_files import MAX_JSON_BYTES, read_json, read_settings

MAX_FILE_BYTES = 16 << 20
MAX_TOKEN_BYTES = 1024

# Byte-level vocabularies spell a printable Latin-1 byte as itself, and the others from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_TO_LETTER = {byte: 0x100 + number for number, byte in enumerate(_UNPRINTABLE)}

_SPACE_MARK = "▁"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Special tokens that must show in a reply, where they frame thoughts and tool calls.
_GEMMA_MARKUP = (
    *("<|channel>", "<channel|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
)
_ADDED_SCORE, _UNUSED_SCORE = -1000.0, -10000.0  # llama.cpp's placeholders


def read_tiktoken(path: Path) -> tuple[dict[str, int], list[list[str]]]:
    """Returns the ids by token, and the merges in order."""
    lines = decode_text(path, read_small_file(path, MAX_FILE_BYTES)).splitlines()
    ranks = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token = base64.b64decode(encoded, validate=True)
            if len(token) > MAX_TOKEN_BYTES or not rank.isdigit():
                raise ValueError
            ranks[token.decode("latin-1").translate(_BYTE_TO_LETTER)] = int(rank)
        except ValueError:
            raise InputError(
                f"{path}: line {number} should be a token of up to {MAX_TOKEN_BYTES:,} bytes in base64 "
                "and its rank; is the file cut short, or a Git LFS pointer?"
            ) from None
    parts = (_parts_before_last_merge(token, ranks) for token in sorted(ranks, key=ranks.__getitem__))
    merges = [pair for pair in parts if len(pair) == 2]
    if not merges:
        raise InputError(f"{path}: the tokenizer has no merges")
    return ranks, merges


def _parts_before_last_merge(token: str, ranks: dict[str, int]) -> list[str]:
    """Returns what the tokens of lower rank make of this one."""
    parts, own = list(token), ranks[token]
    while len(parts) > 2:
        rank, at = min((ranks.get(left + right, own), at) for at, (left, right) in enumerate(pairwise(parts)))
        if rank >= own:
            break
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


class _Table:
    """This table has a token for each row of the embedding; ids that the tokenizer lacks stay unused."""

    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        self.tokens = [f"[PAD{token_id}]" for token_id in range(size)]
        self.types = [int(TokenType.UNUSED)] * size
        self.scores = [_UNUSED_SCORE] * size

    def put(self, token_id: int, text: str, kind: TokenType, score: float = 0.0) -> None:
        if token_id >= len(self.tokens):
            raise InputError(
                f"{self._folder}: the tokenizer has the id {token_id} ({text!r}), "
                f"but vocab_size in config.json is {len(self.tokens)}"
            )
        self.tokens[token_id], self.types[token_id], self.scores[token_id] = text, int(kind), score


def vocabulary_keys(folder: Path, family: Family) -> dict[str, Any]:
    size, ranks_path = family.vocabulary_size, folder / "tiktoken.model"
    json_path, model_path = folder / "tokenizer.json", folder / "tokenizer.model"
    tokenizer = _read_tokenizer(json_path) if json_path.exists() else None
    if not (tokenizer or model_path.exists() or ranks_path.exists()):
        print(
            f"Warning: {folder} has no tokenizer.json or tokenizer.model, so it takes no text",
            file=sys.stderr,
        )
        return {"tokenizer.ggml.model": "none"}
    table = _Table(folder, size)
    if tokenizer and any(step["type"] == "ByteLevel" for step in steps(tokenizer["pre_tokenizer"])):
        keys = _byte_level(json_path, tokenizer, table, family.pretokenizer)
    elif tokenizer and family.architecture == "gemma4":
        keys = _gemma4(json_path, tokenizer, table)
    elif tokenizer and not model_path.exists():
        keys = _sentencepiece_json(json_path, tokenizer, table)
    elif model_path.exists():
        keys = _sentencepiece_model(model_path, table)
    else:
        keys = _tiktoken(ranks_path, table, family.pretokenizer)

    for token_id, (text, special) in added_tokens(folder, tokenizer).items():
        if token_id < size:  # some models add a padding token that has no embedding
            visible = not special or (keys["model"] == "gemma4" and text in _GEMMA_MARKUP)
            kind = TokenType.USER_DEFINED if visible else TokenType.CONTROL
            table.put(token_id, text if special else text.replace(_SPACE_MARK, " "), kind, _ADDED_SCORE)
    if keys["model"] == "llama":
        config = read_settings(folder / "tokenizer_config.json", optional=True)
        keys["add_space_prefix"] = config.flag("add_prefix_space", keys["add_space_prefix"])
        keys["scores"] = table.scores
    keys |= {"tokens": table.tokens, "token_type": table.types}
    keys |= special_token_keys(folder, tokenizer, table.tokens, family)
    if keys["model"] == "gemma4":  # it needs BOS, which some of its tokenizers leave to the chat template
        keys["add_bos_token"] = "bos_token_id" in keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _read_tokenizer(path: Path) -> dict[str, Any]:
    """Returns the contents of tokenizer.json.

    A round trip through the tokenizers package checks the file and spells out its defaults.
    """
    written = read_json(path)
    match written.get("model"):
        case {"continuing_subword_prefix": str(mark)} | {"end_of_word_suffix": str(mark)} if mark:
            raise InputError(f"{path}: a tokenizer that marks parts of words with {mark!r} is not supported")
    try:
        tokenizer: dict[str, Any] = json.loads(tokenizers.Tokenizer.from_str(json.dumps(written)).to_str())
    except Exception as error:  # the package raises nothing narrower
        raise InputError(f"{path}: not a valid tokenizer: {error}") from None
    model = tokenizer["model"]
    if model["type"] != "BPE":
        raise InputError(f"{path}: a {model['type']} tokenizer is not supported, only BPE")
    if not model["merges"]:
        raise InputError(f"{path}: the tokenizer has no merges")
    return tokenizer


def _byte_level(
    path: Path, tokenizer: dict[str, Any], table: _Table, preferred: str | None
) -> dict[str, Any]:
    for text, token_id in tokenizer["model"]["vocab"].items():
        table.put(token_id, text, TokenType.NORMAL)
    return {
        "model": "gpt2",
        "pre": pretokenizer_name(path, tokenizer, preferred),
        "merges": _merges(tokenizer),
        "add_space_prefix": False,
    }


def _merges(tokenizer: dict[str, Any]) -> list[str]:
    """Returns the merges as GGUF spells them. Words hold no plain space, so one with it never applies."""
    return [f"{left} {right}" for left, right in tokenizer["model"]["merges"] if " " not in left + right]


def _tiktoken(path: Path, table: _Table, pretokenizer: str | None) -> dict[str, Any]:
    if pretokenizer != "kimi-k2":
        raise InputError(
            f"{path}: only Kimi's way of splitting words is known; add this model's tokenizer.json"
        )
    ids, merges = read_tiktoken(path)
    for text, token_id in ids.items():
        table.put(token_id, text, TokenType.NORMAL)
    return {
        "model": "gpt2",
        "pre": pretokenizer,
        "merges": list(map(" ".join, merges)),
        "add_space_prefix": False,
    }


def _gemma4(path: Path, tokenizer: dict[str, Any], table: _Table) -> dict[str, Any]:
    """Returns the keys of a vocabulary with SentencePiece's alphabet, merged by a list and not by scores."""
    keys = _sentencepiece_json(path, tokenizer, table)
    return {"model": "gemma4", "merges": _merges(tokenizer), "add_space_prefix": keys["add_space_prefix"]}


def _sentencepiece_json(path: Path, tokenizer: dict[str, Any], table: _Table) -> dict[str, Any]:
    """Returns the keys of a SentencePiece vocabulary that tokenizer.json holds.

    SentencePiece merges the pair with the best score first, so a token scores minus its merge's rank.
    """
    model, marks_spaces, prefixed = tokenizer["model"], False, False
    for step in steps(tokenizer["normalizer"]) + steps(tokenizer["pre_tokenizer"]):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefixed = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}:
                marks_spaces, prefixed = True, prefixed or scheme != "never"
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # no space is left to split at
            case _:
                raise InputError(f"{path}: unknown pre-tokenizer or normalizer {json.dumps(step)[:400]}")
    if not (marks_spaces and model["byte_fallback"]):
        raise InputError(f"{path}: this is neither byte-level BPE nor SentencePiece BPE with byte_fallback")
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(model["merges"]):
        ranks.setdefault(left + right, rank)
    for text, token_id in model["vocab"].items():
        kind = TokenType.BYTE if _BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL
        score = float(-ranks.get(text, len(model["merges"])))
        table.put(token_id, text, TokenType.UNKNOWN if text == model["unk_token"] else kind, score)
    return {"model": "llama", "pre": "default", "add_space_prefix": prefixed}


def _sentencepiece_model(path: Path, table: _Table) -> dict[str, Any]:
    import sentencepiece  # only these models need it

    pieces, content = sentencepiece.SentencePieceProcessor(), read_small_file(path, MAX_JSON_BYTES)
    kinds = {
        TokenType.UNKNOWN: pieces.is_unknown,
        TokenType.CONTROL: pieces.is_control,
        TokenType.UNUSED: pieces.is_unused,
        TokenType.BYTE: pieces.is_byte,
    }
    try:
        pieces.load_from_serialized_proto(content)
        texts = [pieces.id_to_piece(token_id) for token_id in range(pieces.get_piece_size())]
        prefixed = pieces.normalize("a").startswith(_SPACE_MARK)
    except (RuntimeError, OSError, ValueError):
        raise InputError(
            f"{path}: not a SentencePiece model; is it cut short, or a Git LFS pointer?"
        ) from None
    if _is_unigram(pieces):
        raise InputError(f"{path}: a Unigram tokenizer is not supported, only BPE")
    for token_id, text in enumerate(texts):
        kind = next((kind for kind, applies in kinds.items() if applies(token_id)), TokenType.NORMAL)
        table.put(token_id, text, kind, pieces.get_score(token_id))
    return {"model": "llama", "pre": "default", "add_space_prefix": prefixed}


def _is_unigram(pieces: Any) -> bool:
    """Says whether the model is Unigram.

    The package does not tell a model's type, but only Unigram can list several segmentations.
    """
    try:
        pieces.nbest_encode_as_ids("a", 2)
    except (RuntimeError, ValueError):
        return False
    return True
