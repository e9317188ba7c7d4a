"""From the flags and the environment to who may use the server."""

import re
from argparse import Namespace

from launch.cli.commands.access import keys_from
from launch.server.auth import Access
from pipe.errors import InputError


def access_from(arguments: Namespace, *, loopback: bool) -> Access:
    origins = [origin.lower().rstrip("/") for origin in _listed(arguments.cors_origins)]
    if origins == ["localhost"]:  # llama-server's word for the server's own page alone
        origins = []
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
            raise InputError(
                f"--cors-origins takes origins such as http://localhost:3000, not {origin[:80]!r}"
            )
    hosts = [name.lower() for name in _listed(arguments.allowed_hosts)]
    for name in hosts:
        if not re.fullmatch(r"\*|[\w.-]+", name):
            raise InputError(f"--allowed-hosts takes names with no scheme or port, not {name[:80]!r}")
    checks_host = (loopback or hosts) and "*" not in hosts
    return Access(keys_from(arguments), origins, [*hosts, arguments.host.lower()] if checks_host else None)


def _listed(text: str | None) -> list[str]:
    return [entry.strip() for entry in (text or "").split(",") if entry.strip()]
