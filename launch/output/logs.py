"""This sets up pipe's log: on standard error, and with --log-file in a file too."""

import logging
import select
from logging.handlers import WatchedFileHandler
from pathlib import Path

from launch.output.terminal import printable
from pipe.errors import InputError

STAMPED = {"stamped": True}  # as a record's `extra`: it has its time on standard error too
_STDERR = 2

log = logging.getLogger("pipe")


class _Formatter(logging.Formatter):
    def __init__(self, *, stamps_all: bool) -> None:
        super().__init__()
        self._stamps_all = stamps_all

    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        if self._stamps_all or hasattr(record, "stamped"):
            label = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')}.{int(record.msecs):03} {label}"
        return label + printable(super().format(record), keep="\n")  # messages quote untrusted files


class _LogFile(WatchedFileHandler):
    """This appends to a file, which may be rotated. A full disk loses lines, and says so once."""

    _has_failed = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # in opening it again
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        if not self._has_failed:
            self._has_failed = True
            log.warning("%s cannot be written, so it lacks some lines", self.baseFilename)


def start_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(stamps_all=False))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


def add_log_file(path: Path) -> None:
    try:
        handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"--log-file: {path} cannot be written: {error.strerror}") from None
    handler.setFormatter(_Formatter(stamps_all=True))
    log.addHandler(handler)
    for library in map(logging.getLogger, ("uvicorn.error", "asyncio")):  # they report the cause of a 500
        library.handlers = log.handlers


def stderr_has_room(record: logging.LogRecord) -> bool:
    """Says whether a line can be written at once. A pipe that nobody reads would otherwise stop a server."""
    poll = select.poll()
    poll.register(_STDERR, select.POLLOUT)
    return bool(poll.poll(0))
