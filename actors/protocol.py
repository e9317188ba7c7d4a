"""These types are what the caller, the supervisor and the workers tell each other.

All three processes import this module, so it needs no Ray.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pipe
from actors.procfs import Process
from pipe.errors import PipelineError
from pipe.planning.hardware.host import Host
from pipe.planning.plan import Plan
from pipe.transport.network import Network

Show = Callable[[str], None]  # takes the progress and warnings that workers print


@dataclass(frozen=True)
class SupervisorConfig:
    """This tells the supervisor which Ray instance to use, and what environment to give its workers."""

    address: str | None  # of a cluster. Without one, all runs on this machine and nothing is reserved
    workers: int  # how many a private instance starts early
    # These two are for the workers on the caller's machine; other nodes have their own.
    search_path: list[str]
    environment: dict[str, str]
    everywhere: dict[str, str]  # variables for the workers of all nodes

    @classmethod
    def from_this_process(cls, address: str | None, workers: int = 0) -> "SupervisorConfig":
        packages = str(Path(pipe.__file__).absolute().parents[1])
        search_path = [packages, *(entry for entry in map(str, sys.path) if Path(entry).is_absolute())]
        own = {name: value for name, value in os.environ.items() if name.startswith("PIPE_")}
        offline = {name: value for name, value in os.environ.items() if name == "HF_HUB_OFFLINE"}
        return cls(address, workers, search_path, own, offline)


class SurveyRequest(NamedTuple):
    """This says which nodes to survey, and which model they must have."""

    own_model: str  # the caller's file
    model: str  # its name on other nodes
    nodes: tuple[str, ...] | None  # names or addresses, beside the caller's node; None is all
    gpus: bool
    lenient: bool  # nodes that are gone or unfit are left out, not refused


class ClusterSurvey(NamedTuple):
    """This is what a survey found on the nodes."""

    hosts: list[Host]  # the caller's first; each with only what is free, or held by this launch
    inventory: str  # all nodes, in words


class Loaded(NamedTuple):
    """These are the addresses that the caller connects to once all workers have loaded."""

    address: str  # where the first stage listens
    cache_address: str  # on the caller's host; empty if it has no expert cache


class WorkerFailure(PipelineError):
    """A worker was lost, and starting all of them anew may help."""

    out_of_memory = False
    unexplained = False  # the workers stopped but live on, so the coordinator may know better why


class HostGone(WorkerFailure):
    """A worker was lost with its node.

    The class is here so that the caller can unpickle it without importing Ray.
    """


class ResourcesUnavailable(PipelineError):
    """The cluster did not grant what the plan needs. Another plan may fit what is left."""


class Supervision(Protocol):
    """This is the supervisor's interface, whether it runs in the caller's process or in its own.

    One thread calls the methods in turn. Any thread may call `close`, after which they raise.
    """

    def survey(self, request: SurveyRequest) -> ClusterSurvey: ...

    def load(self, plan: Plan, network: Network) -> Loaded:
        """Reserves what the plan needs, and starts its workers."""

    def link(self, results_address: str) -> None:
        """Returns once every stage serves. The coordinator must have connected to the first."""

    def watch(self) -> WorkerFailure:
        """Blocks until the first sign of a failure, and returns it."""

    def dismiss(self, failure: WorkerFailure) -> WorkerFailure:
        """Kills all workers and waits for their end. Returns what is known by then of the cause."""

    def close(self) -> None: ...


class Progress(NamedTuple):
    """These counters show whether a serving worker is getting on."""

    turns: int
    computing: bool  # within a turn
    bytes_read: int  # by the host's expert cache


class Heartbeat(NamedTuple):
    """A heartbeat is a worker's answer to each call of the supervisor."""

    process: Process
    printed: str  # since the last heartbeat
    result: Any  # None until it has loaded, and again once it serves
    progress: Progress | None
    cpu_seconds: float  # of the working thread alone, so it stands still while that sleeps
    oom_kills: int
    ended: str | None  # why it no longer serves; empty if its links closed
    gpu_trouble: str | None = None  # a thread that waits for a GPU spins, so its CPU time says nothing
