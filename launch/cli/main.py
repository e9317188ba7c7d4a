"""The `pipe` command picks the subcommand, and turns each way of ending into an exit status."""

import importlib
import io
import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from actors.cluster.address import in_ray_job
from launch.cli.parser import parse_arguments
from launch.output.logs import add_log_file, start_log
from launch.platforms import require_linux
from pipe.errors import InputError, PipelineError
from pipe.settings.parsers import file_path

log = logging.getLogger("pipe")


def main(argv: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:  # a shell asks, through the script of `pipe completion`
        from launch.cli.commands.completion import complete

        complete()
    _prepare_output()
    try:
        arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        require_linux()
        _widen_log(arguments)
        _warn_of_logged_secrets(arguments)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, _unwind)
        _prepare_hub(arguments)
        importlib.import_module(f"launch.cli.commands.{arguments.command}").execute(arguments)
        sys.stdout.flush()
    except InputError as error:
        log.error("%s", error)
        return 2
    except PipelineError as error:
        log.error("%s", error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except OSError as error:  # a full disk behind stdout, for one
        log.error("%s", error)
        _discard_output()
        return 1
    return 0


def _warn_of_logged_secrets(arguments: Namespace) -> None:
    for flag, instead in (("--api-key", "--api-key-file"), ("--hf-token", "`hf auth login` or HF_TOKEN")):
        if flag in arguments.typed and in_ray_job():
            log.warning(
                "Ray shows a job's command, and so the value of %s, to all who can read its log. "
                "Replace that secret, and use %s",
                flag,
                instead,
            )


def _prepare_hub(arguments: Namespace) -> None:
    """Applies the hub's flags. It precedes any command's import, when the hub's library reads variables."""
    if token := vars(arguments).pop("hf_token", None):
        os.environ["HF_TOKEN"] = token
    if getattr(arguments, "offline", False):
        os.environ["HF_HUB_OFFLINE"] = "1"
    if getattr(arguments, "update", False):
        from launch.cli.update import update_models

        update_models(arguments)


def _unwind(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)


def _discard_output() -> None:
    """Points stdout at /dev/null, or Python would try to flush it again at exit, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _prepare_output() -> None:
    sys.stdout = sys.stdout or Path(os.devnull).open("w")  # noqa: SIM115  (`>&-` leaves Python without one)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    start_log()


def _widen_log(arguments: Namespace) -> None:
    if getattr(arguments, "verbose", False):
        log.setLevel(logging.DEBUG)
    if (name := getattr(arguments, "log_file", None)) is not None:
        add_log_file(file_path(name, "--log-file"))
