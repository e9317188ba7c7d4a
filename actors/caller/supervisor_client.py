"""The client, in the caller's process, starts the supervisor's process and sends it pickled calls.

The supervisor has a process of its own, since ray.init() takes one over: it sets variables, signal handlers
and exit hooks, ties its servers to the calling thread, and exits when they die.
"""

import os
import pickle
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.protocol import (
    ClusterSurvey,
    Fetched,
    FetchRequest,
    Loaded,
    RayLost,
    ResourcesUnavailable,
    Show,
    SupervisorConfig,
    SurveyRequest,
    WorkerFailure,
)
from actors.supervisor.reaper import clear
from pipe.errors import PipelineError
from pipe.memfd import create_memfd
from pipe.planning.plan import Plan
from pipe.transport.network import Network
from pipe.units import format_size

SILENT_SECONDS = 90.0  # a supervisor that is at work gives signs of life
_LOG_TAIL_BYTES = 500
_PYTHON_ERROR = re.compile(r"^(?:[\w.]+(?:Error|Exception):|\[Errno \d+\]) .*", re.MULTILINE)
_FULL_BYTES = 4 << 20  # with less free on its disk, Ray cannot be blamed for a failure
_NO_UV_RUN = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}  # or Ray would start each worker through `uv run`
_RAY_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, the one switch for loopback only
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    # The plan may fill memory on purpose, and the monitor kills workers when the machine is 95% full.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
}
# These wake up to ten times a second, for tasks, objects and other nodes. The instance has none of them.
_SLOWED_TIMERS = (
    "RAY_core_worker_internal_heartbeat_ms",
    "RAY_free_objects_period_milliseconds",
    "RAY_gcs_pull_resource_loads_period_milliseconds",
    "RAY_health_check_period_ms",
    "RAY_io_context_monitor_probe_interval_ms",
    "RAY_kill_idle_workers_interval_ms",
    "RAY_local_fs_monitor_interval_ms",
    "RAY_object_manager_timer_freq_ms",
    "RAY_raylet_check_gc_period_milliseconds",
    "RAY_raylet_report_resources_period_milliseconds",
    "RAY_report_worker_backlog_interval_ms",
)


def ray_environment() -> dict[str, str]:
    """Returns a private instance's environment. The caller's RAY_ variables describe some other cluster."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    timers = dict.fromkeys(_SLOWED_TIMERS, "60000")
    return inherited | _NO_UV_RUN | _RAY_SETTINGS | timers | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


def _cluster_environment(address: str) -> dict[str, str]:
    """Returns the caller's variables, which hold the cluster's token and the job's runtime environment."""
    return _NO_UV_RUN | dict(os.environ) | {"RAY_ADDRESS": address, "RAY_USAGE_STATS_ENABLED": "0"}


class SupervisorClient:
    """This implements `Supervision` by calling the `Supervisor` in another process.

    When Ray or that process is lost, the next call starts another.
    """

    def __init__(self, config: SupervisorConfig, show: Show) -> None:
        self._config, self._show = config, show
        self._changing, self._is_closed = threading.Lock(), False
        self._process: _SupervisorProcess | None = None
        self._needed_paths: set[Path] = set()  # empty unless the latest workers have come to serve

    def survey(self, request: SurveyRequest) -> ClusterSurvey:
        return self._call("survey", request)

    def nodes(self, names: Collection[str] | None, trusted: Collection[str]) -> frozenset[str]:
        return self._call("nodes", names, trusted)

    def fetch(self, plan: Plan, requests: Sequence[FetchRequest]) -> list[Fetched]:
        return self._call("fetch", plan, requests)

    def load(self, plan: Plan, network: Network) -> Loaded:
        self._needed_paths = set()
        return self._call("load", plan, network)

    def link(self, results_address: str) -> None:
        self._call("link", results_address)
        if process := self._process:
            self._needed_paths = process.folders_and_sockets()

    def watch(self, seconds: float) -> None:
        self._call("watch", seconds)

    def dismiss(self, failure: WorkerFailure) -> WorkerFailure:
        if process := self._process:
            try:
                failure = self._call("dismiss", failure)
            except RayLost as cause:
                return cause
            is_sound = self._needed_paths and self._needed_paths <= process.folders_and_sockets()
            if not (self._config.address or is_sound):
                self._end_process(failure)
        return failure

    def close(self) -> None:
        self._is_closed = True
        self._end_process()

    def _call(self, method: str, *arguments: object) -> Any:
        with self._changing:
            if self._is_closed:
                raise PipelineError("the pipeline was closed")
            if not (self._process or self._config.address):
                _require_disk_space()
            self._process = process = self._process or _SupervisorProcess(self._config, self._show)
        try:
            return process.call(method, *arguments)
        except RayLost as failure:
            self._end_process(failure)
            raise
        except ResourcesUnavailable:
            if not process.has_answered:  # it could not join the cluster
                self._end_process()
            raise

    def _end_process(self, failure: WorkerFailure | None = None) -> None:
        with self._changing:
            if self._process:
                if failure and (problem := _lack_of_disk_space()):  # before Ray's files make room
                    failure.args = (f"{failure}: {problem}",)
                self._process.close()
            self._process = None


def _require_disk_space() -> None:
    if problem := _lack_of_disk_space():
        raise PipelineError(f"Ray cannot start: {problem}")


def _lack_of_disk_space() -> str | None:
    folder = tempfile.gettempdir()
    with suppress(OSError):
        if (free := shutil.disk_usage(folder).free) < _FULL_BYTES:
            return f"the disk of {folder} is full ({format_size(free)} free). Make room, or set TMPDIR"
    return None


class _SupervisorProcess:
    """This is one start of the reaper, the supervisor and any private Ray instance."""

    def __init__(self, config: SupervisorConfig, show: Show) -> None:
        self._show = show
        self._unsent = pickle.dumps(config)
        environment = _cluster_environment(config.address) if config.address else ray_environment()
        # The reaper makes the directory, so that it never exists without someone to remove it.
        self._directory = Path(tempfile.gettempdir(), f"pipe-ray-{secrets.token_hex(8)}").absolute()
        self._closing, self.has_answered = threading.Lock(), False
        self._log = os.fdopen(create_memfd("pipe-ray-log"), "rb")
        self._socket, theirs = socket.socketpair()
        theirs.setblocking(True)  # whatever socket.setdefaulttimeout() says
        self._socket.settimeout(SILENT_SECONDS)
        self._answers = self._socket.makefile("rb")
        with theirs:
            self._reaper = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "actors.supervisor.reaper",
                    str(theirs.fileno()),
                    self._directory,
                ],
                env=environment | {"PYTHONPATH": os.pathsep.join(config.search_path)},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def folders_and_sockets(self) -> set[Path]:
        """Returns what a private instance needs of its directory to start a worker. Its logs may go."""
        with suppress(OSError):
            return {path for path in self._directory.rglob("*") if path.is_dir() or path.is_socket()}
        return set()

    def close(self) -> None:
        with self._closing:
            if self._log.closed:
                return
            with self._answers, self._socket, self._log:
                self._socket.shutdown(socket.SHUT_RDWR)  # reaches the reaper even if a fork holds a copy
            # Until the reaper is reaped, no other process can be given its id.
            with suppress(ChildProcessError, ProcessLookupError):
                os.kill(self._reaper.pid, signal.SIGCONT)  # a stopped one would never end
                os.waitid(os.P_PID, self._reaper.pid, os.WEXITED | os.WNOWAIT)
            clear(self._reaper.pid, self._directory)
            self._reaper.wait()

    def call(self, method: str, *arguments: object) -> Any:
        call, self._unsent = self._unsent + pickle.dumps((method, arguments)), b""
        with suppress(OSError):  # a supervisor that has ended may still have said why
            self._socket.sendall(call, socket.MSG_NOSIGNAL)
        while (answer := self._next_answer())[0] == "printed":
            self._show(answer[1])
        if answer[0] == "raised":
            raise answer[1]
        self.has_answered = True
        return answer[1]

    def _next_answer(self) -> tuple[str, Any]:
        try:
            return pickle.load(self._answers)
        except TimeoutError:
            raise RayLost(f"Ray has not answered for {SILENT_SECONDS:.0f} s") from None
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            raise RayLost(f"Ray's driver died{self._last_error()}") from None

    def _last_error(self) -> str:
        with self._closing:
            if self._log.closed:
                return ""
            start = max(os.fstat(self._log.fileno()).st_size - _LOG_TAIL_BYTES, 0)
            tail = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace")
        # Ray's own last lines guess at causes, such as a lack of memory.
        return f": {errors[-1]}" if (errors := _PYTHON_ERROR.findall(tail)) else ""
