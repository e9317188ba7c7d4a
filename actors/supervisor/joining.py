"""Joins a running cluster as a driver, or says soon why not. Ray itself would keep trying for minutes."""

import logging
import threading
from collections.abc import Callable

import ray
from ray._private import services

from pipe.errors import InputError

_JOIN_SECONDS = 20.0
_ON_A_NODE = "Run pipe on a node of the cluster, or through `ray job submit`"


def join(address: str, refuse: Callable[[InputError], None]) -> None:
    """After a refusal, it is for the caller to end this process."""

    def fail(why: str) -> None:
        refuse(InputError(f"could not join the Ray cluster at {address}: {why}"))

    slow = f"no answer in {_JOIN_SECONDS:.0f} s. Check the address, and that this machine is one of its nodes"
    (patience := threading.Timer(_JOIN_SECONDS, fail, [slow])).start()
    try:
        if not services.find_node_ids():
            raise ConnectionError(f"no Ray node runs on this machine. {_ON_A_NODE}")
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray's are of many kinds: a bad token, another version, no such cluster
        fail(str(error))
        threading.Event().wait()
    patience.cancel()
