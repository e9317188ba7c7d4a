"""--mlock: keeps all of a worker's memory out of swap."""

import ctypes
import logging
import os
import re
import resource
from pathlib import Path

_MCL_CURRENT, _MCL_FUTURE, _MCL_ONFAULT = 1, 2, 4
_CAP_IPC_LOCK = 14


def lock_memory() -> None:
    """Pages are locked as they are first touched, so this takes no memory of its own. Failing only warns."""
    # Under a finite limit the call might succeed, and make a later allocation fail.
    if not _may_lock_everything():
        reason = "the limit on locked memory forbids it; raise it with `ulimit -l unlimited`"
    elif ctypes.CDLL(None, use_errno=True).mlockall(_MCL_CURRENT | _MCL_FUTURE | _MCL_ONFAULT):
        reason = os.strerror(ctypes.get_errno())
    else:
        return
    logging.getLogger("pipe").warning("--mlock has no effect: %s", reason)


def _may_lock_everything() -> bool:
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        return True
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    return bool(capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1)
