"""These functions start a private Ray instance or join a cluster, in the supervisor's process.

Both use Ray's private parts.
"""

import inspect
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray._private import node, ray_constants, services

from pipe.errors import InputError, PipelineError

_JOIN_SECONDS = 20.0
_ON_A_NODE = "Run pipe on a node of the cluster, or through `ray job submit`"

_AGENT_PORTS = ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME")


def join(address: str, refuse: Callable[[InputError], None]) -> None:
    """Joins the cluster, or soon tells `refuse` why not. It is then for the caller to end this process."""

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


def start_ray(workers: int, on_server_death: Callable[[str], None]) -> None:
    """Starts an instance in the working directory. This alters Ray for the rest of the process."""
    _omit_services()
    _omit_dashboard_agent()
    _watch_servers(on_server_death)
    # Socket paths end at 107 bytes. This name for the directory is short, wherever that lies.
    directory = f"/proc/{os.getpid()}/cwd"
    ray.init(
        address="local",
        num_cpus=workers,  # Ray starts this many workers early, and each becomes an actor
        num_gpus=0,
        resources={"TPU": 0},  # on finding one, Ray would ask the cloud's metadata service about it
        object_store_memory=ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,  # what this process prints is quoted to the caller if it dies
        _temp_dir=directory,
        _plasma_directory=directory,
    )


def _omit_services() -> None:
    """Keeps Ray from starting three services that ray.init() has no switch for.

    The API server runs even without a dashboard, and calls cloud metadata addresses even with usage
    statistics off. The autoscaler's monitor and the log monitor poll.
    """

    def omit(self: node.Node, **_: Any) -> None:
        self._webui_url = ""

    for starter in ("start_api_server", "start_monitor", "start_log_monitor"):
        if not hasattr(node.Node, starter):
            raise PipelineError(f"Ray {ray.__version__} is not supported: its Node has no {starter}")
        setattr(node.Node, starter, omit)


def _omit_dashboard_agent() -> None:
    """Replaces the dashboard agent with a process that sleeps, since the raylet insists on some agent.

    The real one serves metrics, logs and jobs on ports of its own, and polls.
    """
    start_raylet, start_process = services.start_raylet, services.start_ray_process
    native: Any = ray._raylet
    flag = "--dashboard_agent_command="

    def start_without_ports(*args: Any, **options: Any) -> Any:
        given = inspect.signature(start_raylet).bind(*args, **options).arguments
        for port in _AGENT_PORTS:  # the raylet waits for these
            native.persist_port(given["session_dir"], given["node_id"], getattr(native, port), -1)
        return start_raylet(*args, **options)

    def start_with_stand_in(command: list[str], *args: Any, **options: Any) -> Any:
        stand_in = f'{flag}sh -c "exec sleep infinity"'
        return start_process(
            [stand_in if word.startswith(flag) else word for word in command], *args, **options
        )

    services.start_raylet, services.start_ray_process = start_without_ports, start_with_stand_in


def _watch_servers(on_death: Callable[[str], None]) -> None:
    """Calls `on_death` as soon as one of Ray's servers dies. Ray would wait a minute for it to come back."""
    start = services.start_ray_process

    def watch(pid: int, server: str) -> None:
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        finally:
            on_death(server)

    def start_watched(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        started = start(command, process_type, *args, **options)
        threading.Thread(target=watch, args=(started.process.pid, process_type), daemon=True).start()
        return started

    services.start_ray_process = start_watched
