"""From tokenizer.json or tokenizer.model to the tokenizer.ggml.* keys."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from pipe.errors import InputError
from pipe.formats.conversion.pretokenizers import pretokenizer_name, steps
from pipe.formats.conversion.special_tokens import added_tokens, special_token_keys
from pipe.formats.files import read_small_file
from pipe.formats.json_files import MAX_JSON_BYTES, read_json, read_settings

_SPACE_MARK = "▁"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_ADDED_SCORE, _UNUSED_SCORE = -1000.0, -10000.0  # llama.cpp's placeholders


class _Table:
    """One row per row of the embedding; ids that the tokenizer lacks stay unused."""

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


def vocabulary_keys(folder: Path, size: int) -> dict[str, Any]:
    json_path, model_path = folder / "tokenizer.json", folder / "tokenizer.model"
    tokenizer = _read_tokenizer(json_path) if json_path.exists() else None
    if not (tokenizer or model_path.exists()):
        print(
            f"Warning: {folder} has no tokenizer.json or tokenizer.model, so it takes no text",
            file=sys.stderr,
        )
        return {"tokenizer.ggml.model": "none"}
    table = _Table(folder, size)
    if tokenizer and any(step["type"] == "ByteLevel" for step in steps(tokenizer["pre_tokenizer"])):
        keys = _byte_level(json_path, tokenizer, table)
    elif tokenizer and not model_path.exists():
        keys = _sentencepiece_json(json_path, tokenizer, table)
    else:
        keys = _sentencepiece_model(model_path, table)

    for token_id, (text, special) in added_tokens(folder, tokenizer).items():
        if token_id < size:  # some models add a padding token that has no embedding
            kind = TokenType.CONTROL if special else TokenType.USER_DEFINED
            table.put(token_id, text if special else text.replace(_SPACE_MARK, " "), kind, _ADDED_SCORE)
    if keys["model"] == "llama":
        config = read_settings(folder / "tokenizer_config.json", optional=True)
        keys["add_space_prefix"] = config.flag("add_prefix_space", keys["add_space_prefix"])
        keys["scores"] = table.scores
    keys |= {"tokens": table.tokens, "token_type": table.types}
    keys |= special_token_keys(folder, tokenizer, table.tokens)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _read_tokenizer(path: Path) -> dict[str, Any]:
    """A round trip through the tokenizers package checks the file and spells out its defaults."""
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


def _byte_level(path: Path, tokenizer: dict[str, Any], table: _Table) -> dict[str, Any]:
    for text, token_id in tokenizer["model"]["vocab"].items():
        table.put(token_id, text, TokenType.NORMAL)
    # Byte-level text holds no plain space, so a merge with one never applies.
    merges = [f"{left} {right}" for left, right in tokenizer["model"]["merges"] if " " not in left + right]
    return {
        "model": "gpt2",
        "pre": pretokenizer_name(path, tokenizer),
        "merges": merges,
        "add_space_prefix": False,
    }


def _sentencepiece_json(path: Path, tokenizer: dict[str, Any], table: _Table) -> dict[str, Any]:
    """SentencePiece merges the pair with the best score first, so a token scores minus its merge's rank."""
    model, marks_spaces, prefixed = tokenizer["model"], False, False
    for step in steps(tokenizer["normalizer"]) + steps(tokenizer["pre_tokenizer"]):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefixed = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}:
                marks_spaces, prefixed = True, prefixed or scheme != "never"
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
    """The package does not tell a model's type, but only Unigram can list several segmentations."""
    try:
        pieces.nbest_encode_as_ids("a", 2)
    except (RuntimeError, ValueError):
        return False
    return True
