"""`pipe launch` serves the OpenAI and Anthropic APIs."""

import logging
import signal
import socket
from argparse import Namespace
from contextlib import closing, suppress

from actors.cluster.address import in_ray_job
from launch.cli.access import access_from
from launch.cli.flags.settings import settings_from
from launch.cli.generation import model_from, options_from
from launch.frontend.health import HealthCheck
from launch.frontend.processor import Processor
from launch.frontend.startup import run_plan
from launch.output.logs import stderr_has_room
from launch.output.repeats import RepeatFilter
from launch.server.app import make_app
from launch.server.hosting import is_loopback, listen, serving, url_of
from launch.server.memory import share_one_arena
from launch.server.service import Service
from pipe.engine.coordinator import Coordinator
from pipe.errors import InputError
from pipe.formats.locate import DEFAULT_MODEL
from pipe.formats.sources import parse_source

DRAIN_SECONDS = 30.0
DRAIN_SECONDS_IN_A_JOB = 1.5  # `ray job stop` kills 3 s after its SIGTERM
MAX_DRAIN_SECONDS = 86400

log = logging.getLogger("pipe")


def execute(arguments: Namespace) -> None:
    share_one_arena()
    settings, defaults, drain_seconds = (
        settings_from(arguments),
        options_from(arguments),
        _drain_seconds(arguments),
    )
    with listen(arguments.host, arguments.port) as listener:
        access = access_from(arguments, loopback=is_loopback(listener))
        if not is_loopback(listener) and not access.keys:
            log.warning(
                "%s is not a loopback address, and there is no API key: all who reach it can use it",
                arguments.host,
            )
        with closing(model_from(arguments, settings)) as model:
            model.check(defaults)
            if problem := model.grammars.lack_of_ram:
                log.warning(
                    "tool calls go unchecked, and requests that insist on a format are refused: %s", problem
                )
            service = Service(
                model,
                arguments.alias or _public_name(arguments.model, model),
                defaults,
                len(set(access.keys)),
            )
            # The pipeline closes first, which ends any open streams, so the server need not wait for them.
            with (
                serving(make_app(service, access), listener, service.most_connections),
                run_plan(model.plan, model.checkpoint, model.budget.follow) as coordinator,
                suppress(SystemExit),  # a second SIGTERM cuts the draining short
            ):
                service.coordinator, service.health = coordinator, HealthCheck(coordinator)
                _limit_log()
                with suppress(SystemExit):  # SIGTERM is how a server is meant to end
                    _announce(listener)
                    _sleep_until_signal_or_failure(coordinator)
                if coordinator.failure:  # it ends, so that a restart policy can act
                    raise coordinator.failure
                service.drain(drain_seconds)


def _limit_log() -> None:
    """Applies to pipe's log, and to what asyncio and uvicorn write through Python's last resort."""
    for handler in filter(None, (*log.handlers, logging.lastResort)):
        handler.addFilter(RepeatFilter())
        if not isinstance(handler, logging.FileHandler):
            handler.addFilter(stderr_has_room)


def _announce(listener: socket.socket) -> None:
    log.info("listening on %s", url_of(listener))
    if in_ray_job() and is_loopback(listener):
        log.info(
            "only %s itself can reach that; for other machines, add --host 0.0.0.0 --api-key-file FILE",
            socket.gethostname(),
        )
    elif listener.getsockname()[0] in ("0.0.0.0", "::"):
        log.info("from other machines: http://%s:%d", socket.gethostname(), listener.getsockname()[1])


def _drain_seconds(arguments: Namespace) -> float:
    if arguments.drain_timeout is None:
        return DRAIN_SECONDS_IN_A_JOB if in_ray_job() else DRAIN_SECONDS
    if not 0 <= arguments.drain_timeout <= MAX_DRAIN_SECONDS:
        raise InputError(
            f"--drain-timeout must be from 0 to {MAX_DRAIN_SECONDS}, not {arguments.drain_timeout:g}"
        )
    return arguments.drain_timeout


def _sleep_until_signal_or_failure(coordinator: Coordinator) -> None:
    """Sleeps until a failure, or until a signal's handler raises, whichever thread gets the signal."""
    reader, writer = socket.socketpair()

    def wake(_: object) -> None:
        with suppress(OSError):  # closing the pipeline also counts as its failure
            writer.send(b"\0")

    with reader, writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno())
        coordinator.failed.add_done_callback(wake)
        try:
            while not coordinator.failed.done():
                reader.recv(1)
        finally:
            signal.set_wakeup_fd(previous)


def _public_name(typed: str | None, model: Processor) -> str:
    """Returns the model's name for clients: a hub name or a file's name, but no path."""
    if typed is None and model.plan.settings.plan:  # the saved plan named the model
        return model.checkpoint.path.name
    source, _ = parse_source(DEFAULT_MODEL if typed is None else typed)
    return source.name
