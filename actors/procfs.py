"""These functions inspect and kill a worker through /proc, for when it no longer answers.

They run on the worker's node: in the supervisor's process on its own node, and elsewhere as a Ray task.
"""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

Activity = Literal["busy", "asleep", "stopped"]

_END_SECONDS = 30.0  # a process stuck in a driver call may outlast SIGKILL
_LEAVING_SECONDS = 3.0
_SAMPLES, _SAMPLE_SECONDS = 3, 0.05


class Process(NamedTuple):
    """A process is known by its id and its start time."""

    pid: int
    started: int  # in ticks since boot; tells it from a later process with the same id

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(pid, int(_status(Path(f"/proc/{pid}"))[19]))

    def thread_states(self) -> set[bytes]:
        """Returns the states of its living threads, which are none once it has ended.

        Its main thread is a zombie already while the others are still ending.
        """
        states = set()
        with suppress(OSError):
            if Process.of(self.pid) == self:
                for thread in Path(f"/proc/{self.pid}/task").iterdir():
                    with suppress(OSError):
                        states.add(_status(thread)[0])
        return states - {b"Z", b"X"}


def activity(process: Process) -> Activity:
    """Returns what a process is doing.

    It is busy if some thread always runs, or waits for a core or a disk.
    """
    samples = []
    for _ in range(_SAMPLES):
        samples.append(process.thread_states())
        time.sleep(_SAMPLE_SECONDS)
    if all(states & {b"T", b"t"} for states in samples):
        return "stopped"
    return "busy" if all(states & {b"R", b"D"} for states in samples) else "asleep"


def end(processes: Sequence[Process], leaving: Sequence[Process] = ()) -> int:
    """Kills the processes, waits until their memory is free, and returns `oom_kills()`.

    Those that are `leaving` get a while to end by themselves, or Ray would report a crash.
    """
    began = time.monotonic()
    while living := [each for each in processes if each.thread_states()]:
        if (waited := time.monotonic() - began) > _END_SECONDS:
            break
        for process in living:
            if process not in leaving or waited > _LEAVING_SECONDS:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        time.sleep(0.01)
    return oom_kills()


def oom_kills() -> int:
    """Returns how many processes the kernel has killed for want of the machine's or a container's memory."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_bytes().partition(b"\noom_kill ")[2].split(maxsplit=1)[0])
    return 0


def _status(folder: Path) -> list[bytes]:
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()
