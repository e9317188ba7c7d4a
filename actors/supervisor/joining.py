"""This joins a cluster through Ray's public API, in the supervisor's process."""

import logging
import threading
from collections.abc import Callable

import psutil
import ray

_JOIN_SECONDS = 20.0
_ON_A_NODE = "Run pipe on a node of the cluster, or through `ray job submit`"


def join(address: str, refuse: Callable[[str], None]) -> None:
    """Joins the cluster, or soon tells `refuse` why not. It is then for the caller to end this process."""

    def fail(why: str) -> None:
        refuse(f"could not join the Ray cluster at {address}: {why}")

    slow = f"no answer in {_JOIN_SECONDS:.0f} s. Check the address, and that this machine is one of its nodes"
    (timeout := threading.Timer(_JOIN_SECONDS, fail, [slow])).start()
    try:
        if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
            raise ConnectionError(f"no Ray node runs on this machine. {_ON_A_NODE}")
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray's are of many kinds: a bad token, another version, no such cluster
        fail(str(error))
        threading.Event().wait()
    timeout.cancel()
