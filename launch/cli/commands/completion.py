"""`pipe completion` prints a script, with which a shell asks pipe how a word could go on."""

import os
from argparse import Namespace
from typing import Any

import argcomplete
from argcomplete.completers import FilesCompleter

from launch.cli.parser import build_parser

_MODELS = ("model", "model_flag", "source", "draft", "reference")


def execute(arguments: Namespace) -> None:
    print(argcomplete.shellcode(["pipe"], shell=arguments.shell))


def complete() -> None:
    """Answers the shell, and ends the process."""
    command = [*os.environ.get("COMP_LINE", "").split(), "", ""][1]
    parser, commands = build_parser(command)
    for action in commands[command]._actions if command in commands else ():
        if completer := _COMPLETERS.get(action.dest):
            action.completer = completer  # type: ignore[attr-defined]
    argcomplete.autocomplete(parser, always_complete_options=False)


def _stored(**_: Any) -> list[str]:
    from pipe.formats.inventory import stored_models  # slow to import

    return [model.name for model in stored_models()]


def _stored_or_files(**context: Any) -> list[str]:
    return [*_stored(), *FilesCompleter()(**context)]


_COMPLETERS = {"names": _stored} | dict.fromkeys(_MODELS, _stored_or_files)
