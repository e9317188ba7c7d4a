"""This module shows the progress of long work on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 1.0
LOG_EVERY_SECONDS = 5.0
REDRAW_EVERY_SECONDS = 0.1


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts finished units. Short work prints nothing; a log gets few lines."""
    on_terminal = sys.stderr.isatty()
    done, shown = 0, False
    next_report = time.monotonic() + QUIET_SECONDS

    def report() -> None:
        line = f"{label}: {done / max(total, 1):4.0%}"
        print(f"\r{line}" if on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def advance(units: int) -> None:
        nonlocal done, shown, next_report
        done += units
        if time.monotonic() >= next_report:
            report()
            shown = True
            next_report = time.monotonic() + (REDRAW_EVERY_SECONDS if on_terminal else LOG_EVERY_SECONDS)

    try:
        yield advance
    finally:
        if shown and on_terminal:
            report()
            print(file=sys.stderr)
