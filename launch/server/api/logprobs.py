"""This writes tokens' log-probabilities in the forms that OpenAI's and llama-server's replies have."""

import codecs
from collections.abc import Sequence

from launch.server.wire import Json
from pipe.protocol.request import Prefill, Token
from pipe.text.tokenizer.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity; OpenAI sends this


def token_entries(tokenizer: Tokenizer, tokens: Sequence[Token], *, ids: bool = False) -> list[Json]:
    """Returns the tokens' log-probabilities in the form for chats, or with `ids` for /completion."""

    def entry(token: int, logprob: float) -> Json:
        piece = _piece(tokenizer, token)
        described = {"token": _name(piece), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(piece)}
        return {"id": token} | described if ids else described

    return [
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*best) for best in token.top_logprobs]}
        for token in tokens
        if token.logprob is not None
    ]


class LogprobColumns:
    """This collects the log-probabilities of one choice of /v1/completions.

    Its text offsets run on from chunk to chunk.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add_prompt(self, prompt: Sequence[int], prefill: Prefill, text: str) -> None:
        # The tokens may spell a BOS and a space that the echoed text does not start with.
        self._offset = len(text) - len(
            b"".join(_piece(self._tokenizer, token) for token in prompt).decode(errors="replace")
        )
        self._add(prompt[0], None, [])
        for token, scored in zip(prompt[1:], prefill.logprobs, strict=True):
            self._add(token, scored.logprob, scored.top_logprobs)

    def add(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            self._add(token.id, token.logprob, token.top_logprobs)

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _add(self, token: int, logprob: float | None, best: Sequence[tuple[int, float]]) -> None:
        piece = _piece(self._tokenizer, token)
        top: dict[str, float] | None = None
        if logprob is not None:
            logprob, top = max(logprob, _IMPOSSIBLE), {}
            for other, value in (*best, (token, logprob)):  # of two that spell the same, the likelier stays
                top.setdefault(_name(_piece(self._tokenizer, other)), max(value, _IMPOSSIBLE))
        self._rows.append((_name(piece), logprob, top, max(self._offset, 0)))
        self._offset += len(self._decoder.decode(piece))


def _piece(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.piece(token, special=True) if token < tokenizer.size else b""


def _name(piece: bytes) -> str:
    """Returns a token's text. Part of a character is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
