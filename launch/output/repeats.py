"""This keeps a fault that strikes again and again from flooding the log."""

import logging
import re

MOST_REPEATS, WINDOW_SECONDS = 10, 60
_MOST_KINDS = 1024
_KIND_CHARACTERS = 60


class RepeatFilter(logging.Filter):
    """This lets only a few warnings or errors of one kind through in a minute. The last one says so."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[str, int] = {}
        self._since = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if record.created > self._since + WINDOW_SECONDS:
            self._counts, self._since = {}, record.created
        message = record.getMessage()
        kind = re.sub(r"\d+", "", message[:_KIND_CHARACTERS]) if len(self._counts) < _MOST_KINDS else ""
        count = self._counts[kind] = self._counts.get(kind, 0) + 1
        if count == MOST_REPEATS:
            record.msg, record.args = f"{message} (more like this are left out for up to a minute)", ()
        return count <= MOST_REPEATS
