"""Tells a hung worker from a slow one, by its pulses. Time and evidence are given, so it needs no Ray."""

from collections.abc import Callable

from actors.procfs import Activity
from actors.worker.runner import PULSE_SECONDS, Pulse

LATE_SECONDS = PULSE_SECONDS + 0.25  # then the worker's host is checked
SILENT_SECONDS = 3.0  # then, and as often, its process is looked at
STILL_SECONDS = 60.0  # one wait for a disk shows no progress either


class Heartbeat:
    def __init__(self, now: float) -> None:
        self.latest: Pulse | None = None
        self._heard = self._looked = self._moved = now

    def hear(self, pulse: Pulse, now: float) -> None:
        before, self.latest = self.latest, pulse
        self._heard = self._looked = now
        same = before and (before.progress, before.cpu_seconds) == (pulse.progress, pulse.cpu_seconds)
        if not (same and pulse.progress and pulse.progress.computing):
            self._moved = now

    def is_late(self, now: float) -> bool:
        return now - self._heard > LATE_SECONDS

    def trouble(self, now: float, look: Callable[[], Activity]) -> str | None:
        """A long call that holds the GIL silences a worker too, so silence alone proves nothing."""
        if not self.latest:  # Ray has yet to start it
            return None
        if self.latest.gpu_trouble:
            return self.latest.gpu_trouble
        if now - self._looked > SILENT_SECONDS:
            self._looked, seen = now, look()
            if seen == "stopped":
                return "hung: its process is stopped"
            if seen == "busy" or not self.latest.progress:
                self._moved = now
        if now - self._moved > STILL_SECONDS:
            return f"hung: it has made no progress for {STILL_SECONDS:.0f} s"
        return None
