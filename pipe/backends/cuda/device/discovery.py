"""This finds which GPUs there are, and opens one. Importing it loads none of NVIDIA's libraries."""

import ctypes
import importlib
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

from pipe.backends.cuda.device.autotune import Arithmetic
from pipe.backends.cuda.device.driver import Driver, DriverError, Identity
from pipe.backends.cuda.device.measure import Rates
from pipe.backends.cuda.device.pinning import PinLimit
from pipe.backends.watchdog import watched
from pipe.errors import InputError

MACHINE_OVERRIDE = "PIPE_CUDA_MACHINE"  # names a module to stand in for the real GPUs
USE_CPU = "--devices cpu or --devices cpu,cpu runs on the processor"
STEP_SECONDS = 120  # for each step of the survey
_LEAVING_SECONDS = 5
_MOST_REPORT_BYTES = 1 << 16


class Simulation(Protocol):
    """This tells about GPUs that are not real."""

    label: str  # for all figures that were measured on them

    def busy(self, start: float, end: float) -> list[tuple[str, float, float]]:
        """Returns when each GPU and its PCIe link worked between two instants of time.monotonic()."""


class GpuMachine(Protocol):
    """This is the interface of a module that provides GPUs, real or emulated.

    Indices count the GPUs that CUDA_VISIBLE_DEVICES leaves.
    """

    def identities(self) -> list[Identity]: ...

    def obstacle(self, gpu: Identity) -> str: ...

    def open_gpu(self, index: int, identity: Identity) -> Driver: ...

    def context_bytes(self, index: int, driver: Driver) -> int: ...

    def rates(self, driver: Driver) -> Rates: ...

    def arithmetic(self, driver: Driver) -> Arithmetic: ...

    def pin_limit(self, driver: Driver, free_ram: int) -> PinLimit: ...

    def torch_device(self, index: int) -> str: ...

    def simulation(self) -> Simulation | None: ...


@dataclass(frozen=True)
class Gpu:
    """This is what the planner knows of one GPU. It is plain data, so that each node can send its own."""

    index: int  # the N of cuda:N
    name: str
    uuid: str
    capability: tuple[int, int]
    free_bytes: int  # before any process of ours has opened it
    total_bytes: int
    context_bytes: int  # what each process takes by opening it
    memory_bytes_per_second: float
    pcie_bytes_per_second: float
    staged_bytes_per_second: float
    matmul_flops: float
    dot_ops: float
    float_flops: float
    tensor_cores: bool = True  # whether prompts use them
    pin_bytes: int | None = None  # the most that its host pins, if there is a limit
    pin_reason: str = ""
    untimed: str = ""  # why the rates are assumed instead of measured


class GpuSurvey(NamedTuple):
    """This lists a host's usable GPUs, and says why there are no others. It is plain data, as `Gpu` is."""

    gpus: list[Gpu]  # those that can be used
    obstacles: dict[int, str]  # why each other visible GPU cannot
    absence: str  # why there are no more

    def gpu(self, index: int, label: str = "") -> Gpu:
        """Returns that GPU, or raises an InputError that says what to install or type instead."""
        if found := next((gpu for gpu in self.gpus if gpu.index == index), None):
            return found
        reason = (
            f"cannot be used: {self.obstacles[index]}"
            if index in self.obstacles
            else f"is not there: {self.absence}"
        )
        raise InputError(f"{label or f'cuda:{index}'} {reason}. Otherwise, {USE_CPU}")

    def warnings(self) -> list[str]:
        unusable = [f"cuda:{index} cannot be used: {why}" for index, why in self.obstacles.items()]
        untimed = [gpu for gpu in self.gpus if gpu.untimed]
        return unusable + [f"the speed of cuda:{gpu.index} is assumed: {gpu.untimed}" for gpu in untimed]


def machine() -> GpuMachine:
    return cast(
        GpuMachine,
        importlib.import_module(os.environ.get(MACHINE_OVERRIDE) or f"{__package__}.nvidia.machine"),
    )


def survey_gpus(indices: Collection[int] | None = None, free_ram: int = sys.maxsize) -> GpuSurvey:
    """Examines those GPUs, or all, in a child process, so that this one keeps no context.

    Without a driver it returns at once. A GPU that hangs or crashes the child does not hide the others.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return GpuSurvey([], {}, "CUDA_VISIBLE_DEVICES is empty, which hides every GPU")
    if not os.environ.get(MACHINE_OVERRIDE) and not _has_driver():
        return GpuSurvey([], {}, _no_driver())
    gpus, obstacles, absence, first = list[Gpu](), dict[int, str](), "", 0
    while True:
        index, step = None, "starting Python"
        try:
            for report in _reports([None if indices is None else list(indices), first, free_ram]):
                index, step = report.get("index"), report.get("step", step)
                absence = report.get("absence", absence)
                if gpu := report.get("card"):
                    gpus.append(Gpu(**gpu | {"capability": tuple(gpu["capability"])}))
                elif "obstacle" in report:
                    obstacles[report["index"]] = report["obstacle"]
            return GpuSurvey(gpus, obstacles, absence)
        except ChildProcessError as error:
            if index is None:
                return GpuSurvey(gpus, obstacles, f"{step} {error}")
            obstacles[index], first = f"{step} {error}", index + 1


def _reports(request: list[object]) -> Iterator[dict[str, Any]]:
    """Yields the lines of survey.py as they come. Raises ChildProcessError if it stalls or fails."""
    command = [sys.executable, "-P", "-m", f"{__package__}.survey", json.dumps(request)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        )
        assert child.stdout
        readable, pending = select.poll(), b""
        readable.register(child.stdout, select.POLLIN)
        try:
            while readable.poll(1000 * STEP_SECONDS):
                if not (more := os.read(child.stdout.fileno(), _MOST_REPORT_BYTES)):
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(_LEAVING_SECONDS)
                    errors.seek(0)
                    last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise ChildProcessError(f"failed ({last_words or 'its process died'})")
                *lines, pending = (pending + more).split(b"\n")
                for report in map(json.loads, lines):
                    if report is None:
                        return
                    yield report
            raise ChildProcessError(f"did not end within {STEP_SECONDS} s")
        finally:
            child.stdout.close()
            end_child(child)


def end_child(child: subprocess.Popen[bytes]) -> None:
    """Kills the child, and waits only a while: a process that is stuck in the driver may outlast SIGKILL."""
    child.kill()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_LEAVING_SECONDS)


def open_driver(gpu: int | str) -> Driver:
    """Opens a GPU by index or UUID. This process keeps the GPU's context from then on."""
    gpus = machine()
    return watched(lambda: gpus.open_gpu(*_find(gpu)))()


class _WatchedDriver:
    def __init__(self, driver: Driver) -> None:
        self.identity, self._driver = driver.identity, driver

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, method := watched(getattr(self._driver, name)))
        return method


def with_watchdog(driver: Driver) -> Driver:
    """Returns the same driver, with every call marked for the watchdog."""
    return cast(Driver, _WatchedDriver(driver))


def torch_device(gpu: int | str) -> str:
    """Returns what torch calls the GPU in this process."""
    return machine().torch_device(_find(gpu)[0])


def _find(gpu: int | str) -> tuple[int, Identity]:
    visible = machine().identities()
    for index, identity in enumerate(visible):
        if gpu in (index, identity.uuid):
            return index, identity
    raise DriverError(f"GPU {gpu} is not among the {len(visible)} that this process sees")


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _no_driver() -> str:
    from pipe.backends.cuda.device.nvidia.libraries import torch_build

    torch = torch_build()
    advice = "NVIDIA's driver was not found. If this machine has a GPU, install the driver"
    if torch.cuda:
        return advice
    return f"{advice} and a CUDA build of torch: the installed torch {torch.version} is built without CUDA"
