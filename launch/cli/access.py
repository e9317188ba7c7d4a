"""This reads who may use the server from the flags, their files and the environment.

No message quotes a key.
"""

import csv
import os
import re
from argparse import Namespace

from launch.cli.input import read_prompt
from launch.server.auth import Access
from pipe.errors import InputError

_VARIABLES = ("PIPE_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY")
_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z][\w-]*)\s*=\s*(?![=\s])(.*)")
_QUOTED = re.compile(r"""(["'])((?:(?!\1).)*)\1""")
_BEARER_TOKEN = re.compile(r"[\w.~+/-]+=*")  # RFC 6750's characters
# Markup or a placeholder would be a key that anyone can guess.
_NO_KEY = re.compile(r"\W+|```.*|[\[{<].*[\]}>\"']|[\"'].*|.*:|\$\{?[A-Z_]+\}?")
_COMMENT = re.compile(r"^\s*;|(?:^|\s)(?:#|//\s)")
_WORD = re.compile(r"[A-Za-z]{1,15}")


def keys_from(arguments: Namespace) -> list[str]:
    """Returns the API keys of the flags or, without those, of the environment.

    A source that is given but empty is an error, lest a script's unset variable open the server.
    """
    sources = [("--api-key", _listed(text, "--api-key")) for text in arguments.api_key or ()]
    sources += [(file, _keys_in(file)) for file in arguments.api_key_file or ()]
    if not arguments.typed & {"--api-key", "--api-key-file"}:
        sources += [(name, _listed(os.environ[name], name)) for name in _VARIABLES if name in os.environ]
    for name, keys in sources:
        if not keys:
            raise InputError(f"{name} holds no key")
    return list(dict.fromkeys(key for _, keys in sources for key in keys))


def _listed(text: str, where: str) -> list[str]:
    """Reads a row of CSV, as llama-server does."""
    try:
        (row,) = csv.reader([text.strip().replace("\n", " ")], skipinitialspace=True)
    except csv.Error as error:
        raise InputError(f"{where}: is not a list of keys: {error}") from None
    return _checked(row, where)


def _keys_in(file: str) -> list[str]:
    keys = []
    for number, line in enumerate(read_prompt(file).split("\n"), 1):
        keys += _keys_on(_COMMENT.split(line, maxsplit=1)[0].strip(), f"{file}: line {number}")
    return keys


def _keys_on(line: str, where: str) -> list[str]:
    quote_it = "If it is one key, put it in double quotes"
    if assignment := _ASSIGNMENT.fullmatch(line):
        name, line = assignment.groups()
        if re.search("api[_-]?keys?$", name, re.IGNORECASE):
            if not (line := _unquoted(line)):
                raise InputError(f"{where} holds no key")
        elif line or (name.isupper() and "_" in name):  # base64 may end in =
            raise InputError(f"{where} sets a variable other than PIPE_API_KEY. {quote_it}")
        else:
            line = assignment[0]
    elif _QUOTED.fullmatch(line):
        return _checked([_unquoted(line)], where)
    keys = [key for part in re.split("[,;]", line) if (key := _unquoted(part.strip()))]
    # A piece of a password that holds a comma would be a short key.
    if re.search("[,;]", line) and not all(map(_BEARER_TOKEN.fullmatch, keys)):
        raise InputError(f"{where} is not a plain list of keys: write one to a line. {quote_it}")
    # As in a table of users and their keys, whose names anyone could guess.
    if any(map(_WORD.fullmatch, keys)) and not all(map(_WORD.fullmatch, keys)):
        raise InputError(f"{where} has a plain word beside a key: put a # before a name or a remark")
    if any(map(_NO_KEY.fullmatch, keys)):
        raise InputError(f"{where} looks like a heading or a placeholder: start it with #. {quote_it}")
    return _checked(keys, where)


def _unquoted(text: str) -> str:
    return match[2] if (match := _QUOTED.fullmatch(text)) else text


def _checked(entries: list[str], where: str) -> list[str]:
    keys = [key for entry in entries if (key := entry.strip())]
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise InputError(f"{where}: a key must be visible ASCII characters, without spaces")
    return keys


def access_from(arguments: Namespace, *, loopback: bool) -> Access:
    origins = [origin.lower().rstrip("/") for origin in _comma_separated(arguments.cors_origins)]
    if origins == ["localhost"]:  # llama-server's word for the server's own page alone
        origins = []
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
            raise InputError(
                f"--cors-origins takes origins such as http://localhost:3000, not {origin[:80]!r}"
            )
    hosts = [name.lower() for name in _comma_separated(arguments.allowed_hosts)]
    for name in hosts:
        if not re.fullmatch(r"\*|[\w.-]+", name):
            raise InputError(f"--allowed-hosts takes names with no scheme or port, not {name[:80]!r}")
    checks_host = (loopback or hosts) and "*" not in hosts
    return Access(keys_from(arguments), origins, [*hosts, arguments.host.lower()] if checks_host else None)


def _comma_separated(text: str | None) -> list[str]:
    return [entry.strip() for entry in (text or "").split(",") if entry.strip()]
