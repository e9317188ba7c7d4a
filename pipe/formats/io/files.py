"""This module reads untrusted files and turns them into text, with errors that say what a wrong file is."""

import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pipe.errors import InputError

if TYPE_CHECKING:
    from pipe.formats.checkpoint import Tensor

SNIFF_BYTES = 512


def cache_folder() -> Path:
    if chosen := os.environ.get("PIPE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "pipe"


def create_folder(folder: Path, variable: str = "PIPE_CACHE") -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot create the cache: {error.strerror}; set {variable} to a writable folder"
        ) from None


@contextmanager
def open_regular(path: Path) -> Iterator[int]:
    """Yields a descriptor for reading. Any OSError, also from the body, becomes an InputError."""
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise InputError(f"{path}: is a folder, not a file")
        if not stat.S_ISREG(mode):
            raise InputError(f"{path}: is a pipe, socket or device, not a regular file")
        # O_NONBLOCK covers a pipe that took the file's place since the check.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


def failed_download(head: bytes) -> str | None:
    """Returns what a file that starts with `head` is, if it is something that downloads leave by mistake."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "the file is empty; download it again"
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return "this is an HTML page; download the file itself (on huggingface.co, /resolve/ and not /blob/)"
    if len(head) >= SNIFF_BYTES and not any(head):
        return "the file starts with zeros, like an unfinished download"
    return None


def check_extents(path: Path, tensors: Iterable["Tensor"], data_start: int, file_size: int) -> None:
    """Refuses tensors that overlap, or that end beyond their file."""
    end, previous = data_start, ""
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset < end:
            raise InputError(f"{path}: tensors {previous!r} and {tensor.name!r} overlap")
        end, previous = tensor.offset + tensor.nbytes, tensor.name
    if file_size < end:
        raise InputError(
            f"{path}: truncated: {end - file_size:,} of {end:,} bytes are missing; "
            "resume or repeat the download"
        )


def read_small_file(path: Path, limit: int) -> bytes:
    """Returns the whole of a file of at most `limit` bytes."""
    with open_regular(path) as descriptor, open(descriptor, "rb", closefd=False) as file:
        size = os.fstat(descriptor).st_size
        if size > limit:
            raise InputError(f"{path}: too large: {size:,} bytes, and the limit is {limit:,}")
        return file.read(size)


def decode_text(name: str | Path, content: bytes, encoding: str | None = None) -> str:
    """Returns the text of a user's file, without its byte order mark. Every text format comes through here.

    Unless `encoding` is given, JSON's rule applies: UTF-8, or else UTF-16 or UTF-32 as the first bytes say.
    """
    try:
        return content.decode(encoding or json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}: line {line} is not {error.encoding[:6].upper()} "
            f"(byte 0x{error.object[error.start]:02X}); save it as UTF-8"
        ) from None
