"""Reading the text of -p, -f or standard input."""

import codecs
import logging
import re
from pathlib import Path

from launch.cli.input import is_inherited, offers_text, read_input
from pipe.errors import InputError
from pipe.text.tokenizer.tokenizer import MAX_TEXT_BYTES

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_WIDE_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "UTF-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "UTF-16",
}


def joined_text(prompt: str | None, file: str | None) -> str:
    """Returns the text of -p or -f, after any piped text and an empty line."""
    if prompt is None and file is None:
        return read_prompt(None)
    given = read_prompt(file) if prompt is None else prompt
    piped = read_prompt(None) if offers_text(besides=file) else ""
    return "\n\n".join(text for text in (piped, given) if text) if piped.strip() else given


def exact_text(prompt: str | None, file: str | None) -> str:
    """Returns the one text of -p, -f or standard input: joining two would add tokens that neither has."""
    given = (prompt, file) != (None, None)
    if given and not is_inherited() and offers_text(besides=file) and _read(None)[1]:
        flag = "-f" if prompt is None else "-p"
        raise InputError(f"both {flag} and standard input give a text: leave out {flag}, or add </dev/null")
    return read_exactly(file) if prompt is None else prompt


def read_prompt(file: str | None) -> str:
    """The text that a person sees in the file, whichever editor saved it. None is standard input."""
    name, content = _read(file)
    text = _decode(name, content, _wide_encoding(content) or "UTF-8").removeprefix("\ufeff")
    if "\0" in text:
        raise InputError(f"{name}: holds NUL bytes, like a binary file or unmarked UTF-16; save it as UTF-8")
    return re.sub("\r\n?", "\n", text).removesuffix("\n")


def read_exactly(file: str | None) -> str:
    """The file's own bytes, as llama-tokenize takes them."""
    name, content = _read(file)
    if encoding := _wide_encoding(content):
        raise InputError(f"{name}: is {encoding}, and its bytes are tokenized as they are; save it as UTF-8")
    if content.startswith(codecs.BOM_UTF8):
        logging.getLogger("pipe").warning("%s starts with a byte order mark, which is tokenized too", name)
    return _decode(name, content, "UTF-8")


def _read(file: str | None) -> tuple[str, bytes]:
    name = "standard input" if file is None else file
    try:
        if file is None:
            content = read_input(MAX_TEXT_BYTES)
        else:
            with Path(file).open("rb") as stream:  # may be a pipe, so its size is unknown
                content = stream.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}") from None
    if len(content) > MAX_TEXT_BYTES:
        raise InputError(f"{name}: is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    return name, content


def _wide_encoding(content: bytes) -> str | None:
    return next((encoding for marks, encoding in _WIDE_ENCODINGS.items() if content.startswith(marks)), None)


def _decode(name: str, content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}: line {line} is not {encoding} (byte 0x{content[error.start]:02X}); save it as UTF-8"
        ) from None
