"""This decides who may use the server, by the Host header, the calling page's origin, and the API key."""

import hashlib
import ipaddress
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from launch.server.errors import error_response

_OWNER = "pipe.owner"


@dataclass(frozen=True)
class Access:
    """This lists the keys, origins and host names that the server accepts."""

    keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # of other pages that may call; "*" is any
    hosts: Sequence[str] | None = ()  # names besides loopback's own; None checks nothing


def guarded(app: ASGIApp, access: Access, public: Collection[str]) -> ASGIApp:
    """Wraps the app in the checks. Every path that is not `public` needs a key."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            _check_host(access, headers)
            _check_origin(access, headers)
            if access.keys and scope["path"] not in public:
                scope[_OWNER] = hashlib.sha256(_find_key(access, headers).encode()).hexdigest()
        except HTTPException as refusal:
            await error_response(refusal, scope["path"])(scope, receive, send)
        else:
            await app(scope, receive, send)

    if not access.origins:
        return guard
    return CORSMiddleware(guard, access.origins, allow_methods=["GET", "POST", "DELETE"], allow_headers=["*"])


def owner(scope: Scope) -> str:
    """Returns a name for a request's key, once it has passed the checks. It is the same in every run."""
    return scope.get(_OWNER, "")


def is_trusted(access: Access, headers: Headers) -> bool:
    """Says whether a request to a public path would be let in elsewhere too."""
    with suppress(HTTPException):
        return not access.keys or bool(_find_key(access, headers))
    return False


def _check_host(access: Access, headers: Headers) -> None:
    """Refuses unknown host names.

    A web page can point a name of its own at 127.0.0.1, and would then be of the same origin.
    """
    host = headers.get("host", "localhost").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].removesuffix(".")
    if access.hosts is not None and name not in access.hosts and not _names_loopback(name):
        raise HTTPException(403, f"the Host header names {name[:80]!r}; --allowed-hosts would admit it")


def _names_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return address.is_loopback


def _check_origin(access: Access, headers: Headers) -> None:
    """Refuses other pages' calls. Without CORS headers a browser hides the reply, but still sends a POST.

    A simple POST needs no preflight, and another port of loopback is no safer than any other origin: local
    servers show pages from anywhere.
    """
    origin = headers.get("origin", "").lower()
    own = origin.partition("://")[2] == headers.get("host", "").lower()
    if origin and not own and origin not in access.origins and "*" not in access.origins:
        raise HTTPException(403, f"pages from {origin[:80]!r} may not call; --cors-origins would admit them")


def _find_key(access: Access, headers: Headers) -> str:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = (bearer if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip().encode()
    for key in access.keys:
        if secrets.compare_digest(given, key.encode()):
            return key
    problem = "the API key is wrong" if given else "send an API key, as `Authorization: Bearer KEY`"
    raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
