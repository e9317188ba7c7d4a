"""The reaper is the small process at the root of a private Ray instance. It sees that nothing stays behind.

    caller -> reaper -> supervisor -> Ray's servers -> stage actors

The reaper leads a Unix session of its own, so signals to the caller's process group miss it, and all of
the instance can be found by its session id. It clears up when the caller or the supervisor goes; if the
reaper itself is killed, the caller does.
"""

import ctypes
import os
import select
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CLEAR_SECONDS = 30.0  # a process stuck in a driver call may outlast SIGKILL


def clear(reaper_pid: int, directory: Path) -> None:
    """Kills all of an instance but its reaper, then removes its files. It holds nothing worth saving."""
    deadline = time.monotonic() + _CLEAR_SECONDS
    while (members := list(_living_members(reaper_pid))) and time.monotonic() < deadline:
        for pid in members:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    shutil.rmtree(directory, ignore_errors=True)


def _living_members(reaper_pid: int) -> Iterator[int]:
    for entry in Path("/proc").iterdir():
        with suppress(OSError):
            if entry.name.isdigit() and os.getsid(pid := int(entry.name)) == reaper_pid != pid:
                state = (entry / "stat").read_bytes().rpartition(b")")[2].split()[0]
                # The main thread is a zombie already while the others are still ending.
                if state != b"Z" or len(list((entry / "task").iterdir())) > 1:
                    yield pid


def _run(channel: int, directory: Path) -> None:
    reaper_pid = os.getpid()
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))  # a container's first process may never reap orphans
    signalled, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in stops:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    supervisor_gone, held_by_supervisor = os.pipe()
    directory.mkdir(mode=0o700, parents=True)
    try:
        os.chdir(directory)
        if os.fork() == 0:
            signal.set_wakeup_fd(-1)
            for number in stops:
                signal.signal(number, signal.SIG_DFL)
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            _become_supervisor(channel, reaper_pid)
        os.close(held_by_supervisor)
        ends = select.poll()
        for descriptor in (signalled, supervisor_gone):
            ends.register(descriptor, select.POLLIN)
        ends.register(channel, select.POLLRDHUP)  # what can be read there is the supervisor's
        ends.poll()
    finally:
        clear(reaper_pid, directory)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _become_supervisor(channel: int, reaper_pid: int) -> NoReturn:
    try:
        if os.getppid() == reaper_pid:  # or else it died before the death signal was asked for
            from actors.supervisor.server import serve

            serve(channel)
    except BaseException as error:
        traceback.print_exception(error, limit=0, chain=False)
    finally:
        os._exit(1)


if __name__ == "__main__":
    try:
        _run(int(sys.argv[1]), Path(sys.argv[2]))
    except OSError as error:
        sys.exit(str(error))
