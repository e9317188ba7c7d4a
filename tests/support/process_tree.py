"""Finds and inspects the processes that one launch started, even after they lose their parent."""

import os
import time
from contextlib import suppress

import psutil

from bench.support.serving.faults import titled

DEADLINE_SECONDS = 120


def wait_for(condition, what, seconds=DEADLINE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


class Tree:
    """Descendants, and whatever else shares a Unix session with one. Ray's titles overwrite environments."""

    def __init__(self, root, ignore_present=False):
        self.root = psutil.Process(root)
        self._sessions = set()
        self._outside = os.getsid(0)
        self._ignored = [self.root, *(self.root.children(recursive=True) if ignore_present else [])]

    def living(self):
        """All but the root."""
        descendants = self.root.children(recursive=True) if self.root.is_running() else []
        for process in descendants:
            with suppress(ProcessLookupError):
                self._sessions.add(os.getsid(process.pid))
        self._sessions.discard(self._outside)
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                ours = process in descendants or os.getsid(process.pid) in self._sessions
                if ours and process not in self._ignored and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def named(self, words):
        return titled(self.living(), words)

    def shared_memory_files(self):
        paths = set()
        for process in self.living():
            with suppress(psutil.NoSuchProcess):
                paths |= {area.path for area in process.memory_maps() if area.path.startswith("/dev/shm/")}
        return paths

    def kill(self):
        for process in self.living():
            with suppress(psutil.NoSuchProcess):
                process.kill()
