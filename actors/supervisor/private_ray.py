"""This starts a private Ray instance, in the supervisor's process.

It is the one place that changes Ray's private parts. A later Ray may have moved them, so the outcome is
checked too: only known servers start, Python calls no other host, and all listens on loopback.
"""

import inspect
import ipaddress
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray

from actors.supervisor.version import INSTALL
from pipe.errors import InputError

_SERVERS = ("gcs_server", "raylet", "reaper")
_AGENT_PORTS = ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME")
_AGENT_FLAG = "--dashboard_agent_command="
_OBJECT_STORE_BYTES = 75 << 20  # the least that Ray takes


def start_ray(workers: int, on_server_death: Callable[[str], None]) -> None:
    """Starts an instance in the working directory. This alters Ray for the rest of the process."""
    sys.addaudithook(_refuse_other_hosts)
    with _needing("its private parts have moved"):
        from ray._private import node, services

        _omit_services(node.Node)
        _omit_dashboard_agent(services)
        _watch_servers(services, on_server_death)
        if not _is_loopback(ray.util.get_node_ip_address()):
            raise _unsupported("it would listen beyond loopback")
    # Socket paths end at 107 bytes. This name for the directory is short, wherever that lies.
    directory = f"/proc/{os.getpid()}/cwd"
    with _needing("it takes other arguments"):
        ray.init(
            address="local",
            num_cpus=workers,  # Ray starts this many workers early, and each becomes an actor
            num_gpus=0,
            resources={"TPU": 0},  # on finding one, Ray would ask the cloud's metadata service about it
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,  # what this process prints is quoted to the caller if it dies
            _temp_dir=directory,
            _plasma_directory=directory,
        )
    _require_loopback()


def _unsupported(why: str) -> InputError:
    return InputError(
        f"Ray {ray.__version__} cannot be kept to this machine, since {why}. "
        f"Run `{INSTALL}`, or use --runtime local"
    )


@contextmanager
def _needing(change: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        raise _unsupported(f"{change} ({type(error).__name__}: {error})") from None


def _omit_services(node_class: type) -> None:
    """Keeps Ray from starting three services that ray.init() has no switch for.

    The API server runs even without a dashboard, and calls cloud metadata addresses even with usage
    statistics off. The autoscaler's monitor and the log monitor poll.
    """

    def omit(self: Any, *_: Any, **__: Any) -> None:
        self._webui_url = ""

    for starter in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(node_class, starter, omit)


def _omit_dashboard_agent(services: Any) -> None:
    """Replaces the dashboard agent with a process that sleeps, since the raylet insists on some agent.

    The real one serves metrics, logs and jobs on ports of its own, and polls.
    """
    start_raylet, start_process = services.start_raylet, services.start_ray_process
    native: Any = ray._raylet

    def start_without_ports(*args: Any, **options: Any) -> Any:
        given = inspect.signature(start_raylet).bind(*args, **options).arguments
        for port in _AGENT_PORTS if hasattr(native, "persist_port") else ():  # since 2.54, the raylet waits
            native.persist_port(given["session_dir"], given["node_id"], getattr(native, port), -1)
        return start_raylet(*args, **options)

    def start_with_stand_in(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        stand_in = f'{_AGENT_FLAG}sh -c "exec sleep infinity"'
        command = [stand_in if word.startswith(_AGENT_FLAG) else word for word in command]
        if process_type == "raylet" and stand_in not in command:
            raise _unsupported("its dashboard agent cannot be left out")
        return start_process(command, process_type, *args, **options)

    services.start_raylet, services.start_ray_process = start_without_ports, start_with_stand_in


def _watch_servers(services: Any, on_death: Callable[[str], None]) -> None:
    """Calls `on_death` as soon as one of Ray's servers dies. Ray would wait a minute for it to come back."""
    start = services.start_ray_process

    def watch(pid: int, server: str) -> None:
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        finally:
            on_death(server)

    def start_watched(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type not in _SERVERS:
            raise _unsupported(f"it starts a service called {process_type}")
        started = start(command, process_type, *args, **options)
        threading.Thread(target=watch, args=(started.process.pid, process_type), daemon=True).start()
        return started

    services.start_ray_process = start_watched


def _refuse_other_hosts(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host and not _is_loopback(os.fsdecode(host)):
        raise PermissionError(f"a private Ray instance may not call {host}")


def _require_loopback() -> None:
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            for link in process.net_connections("tcp"):
                if link.status == psutil.CONN_LISTEN and not _is_loopback(link.laddr.ip):
                    raise _unsupported(f"its {process.name()} listens on {link.laddr.ip}")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    return host == "localhost"
