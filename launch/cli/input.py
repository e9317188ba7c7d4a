"""This module reads the text of -p, -f or standard input, and tells piped text from a pipe left open."""

import codecs
import logging
import os
import re
import select
import stat
import sys
from contextlib import suppress
from pathlib import Path

from pipe.errors import InputError
from pipe.formats.io.files import decode_text
from pipe.settings.parsers import file_path
from pipe.text.tokenizer.tokenizer import MAX_TEXT_BYTES
from pipe.units import format_size

# How long a silent pipe may stay so, when no program is known to be writing to it.
OWN_PIPE_SECONDS = 5.0
INHERITED_PIPE_SECONDS = 0.5
NOTICE_SECONDS = 2.0

log = logging.getLogger("pipe")


def read_input(limit: int) -> bytes:
    """Reads to the end, or until there are more than `limit` bytes."""
    if not sys.stdin:
        return b""
    if _pipe() is None:
        return sys.stdin.buffer.read(limit + 1)
    content, patience = bytearray(), NOTICE_SECONDS
    while len(content) <= limit:
        if not _ready(patience):
            log.info("waiting for standard input to end; add </dev/null if no text is to come from it")
            patience = float("inf")
        elif chunk := os.read(sys.stdin.fileno(), 1 << 16):
            content += chunk
        else:
            break
    return bytes(content)


def offers_text(besides: str | None = None) -> bool:
    """Says whether to read standard input although a flag gives a text, perhaps from the file `besides`."""
    if not sys.stdin:
        return False
    with suppress(OSError):  # a replaced sys.stdin has no descriptor
        status = os.fstat(sys.stdin.fileno())
        if stat.S_ISCHR(status.st_mode) or (besides and _is_same(Path(besides), status)):
            return False  # a terminal, /dev/null, or -f /dev/stdin
    if sys.stdin.seekable():
        if sys.stdin.buffer.tell() == 0:
            return True
        log.info("standard input is left alone: another program, such as a shell's loop, is reading it")
        return False
    if (pipe := _pipe()) is None:
        return False
    if _ready(0) or _has_producer(pipe):
        return True
    if is_inherited():
        return _ready(INHERITED_PIPE_SECONDS)
    if not _ready(OWN_PIPE_SECONDS):
        log.info("standard input stayed silent for %g s; give /dev/null to skip that wait", OWN_PIPE_SECONDS)
    return _ready(0)


def is_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def is_inherited() -> bool:
    """Says whether standard input is a pipe that the parent has as its own, as a shell's loop does."""
    return (pipe := _pipe()) is not None and _is_same(Path(f"/proc/{os.getppid()}/fd/0"), pipe)


def warn_of_late_text() -> None:
    """Warns if text has come on standard input after the command took it to be idle."""
    if _pipe() is not None:
        import fcntl
        import termios

        if any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4))):
            log.warning("text came on standard input too late to be used; -f /dev/stdin waits for it")


def _pipe() -> os.stat_result | None:
    """Returns the status of standard input if it is a pipe or a socket."""
    with suppress(OSError):
        if sys.stdin:
            status = os.fstat(sys.stdin.fileno())
            if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                return status
    return None


def _ready(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], None if seconds == float("inf") else seconds)[0])


def _has_producer(pipe: os.stat_result) -> bool:
    """Says whether a program's output feeds the pipe, as in a shell's pipeline, which may take any time."""
    if stat.S_ISSOCK(pipe.st_mode):
        return False
    if any(_is_same(each / "fd/1", pipe) for each in Path("/proc").iterdir() if each.name.isdecimal()):
        return True
    # Another user's program, as after sudo, is hidden. But a parent that holds no end has given both away.
    with suppress(OSError):
        parent = os.getppid()
        held = list(Path(f"/proc/{parent}/fd").iterdir())
        return os.getsid(parent) == os.getsid(0) and not any(_is_same(each, pipe) for each in held)
    return False


def _is_same(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), status)
    except OSError:
        return False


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
    """Returns the text that a person sees in the file, whichever editor saved it. None is standard input."""
    name, content = _read(file)
    # With a NUL among its first two bytes, any file would decode as UTF-16.
    starts_with_nul = b"\0" in content[:2] and not content.startswith(codecs.BOM_UTF32_BE)
    if starts_with_nul or "\0" in (text := decode_text(name, content)):
        raise InputError(f"{name}: holds NUL bytes, like a binary file or unmarked UTF-16; save it as UTF-8")
    return re.sub("\r\n?", "\n", text).removesuffix("\n")


def read_exactly(file: str | None) -> str:
    """Returns the text whose UTF-8 is the file's own bytes, as llama-tokenize takes them."""
    name, content = _read(file)
    text = decode_text(name, content, "utf-8")
    if text.startswith("\ufeff"):
        log.warning("%s starts with a byte order mark, which is tokenized too", name)
    return text


def _read(file: str | None) -> tuple[str, bytes]:
    name = "standard input" if file is None else file
    try:
        if file is None:
            content = read_input(MAX_TEXT_BYTES)
        else:
            with file_path(file, "a flag").open("rb") as stream:  # may be a pipe, so its size is unknown
                content = stream.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}") from None
    if len(content) > MAX_TEXT_BYTES:
        raise InputError(f"{name}: is larger than the limit of {format_size(MAX_TEXT_BYTES)}")
    return name, content
