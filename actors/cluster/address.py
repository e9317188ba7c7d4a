"""These functions tell which Ray cluster to use, if any, and which of its nodes a name means.

The caller and the supervisor both use them, so they need no Ray.
"""

import os
from typing import Protocol

from pipe.errors import InputError
from pipe.settings import Settings


class Named(Protocol):
    """This is a node or a host, as far as --devices can name it."""

    @property
    def name(self) -> str: ...

    @property
    def address(self) -> str: ...


def answers_to(asked: str, node: Named) -> bool:
    return asked.lower() in (node.name.lower(), node.name.lower().partition(".")[0], node.address)


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def cluster_address(settings: Settings) -> str | None:
    """Returns the address that was given, or else that of the Ray job which this process belongs to."""
    if settings.address is None:
        in_job = in_ray_job() and settings.runtime != "local"
        return os.environ.get("RAY_ADDRESS", "auto") if in_job else None
    host, _, port = settings.address.rpartition(":")
    if settings.address != "auto" and not (
        host and "/" not in host and port.isdecimal() and int(port) < 65536
    ):
        raise InputError(
            f"--address must be auto, or the HOST:PORT that `ray start --head` printed, "
            f"not {settings.address!r}. From a machine outside the cluster, use `ray job submit`"
        )
    return settings.address
