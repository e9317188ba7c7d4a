"""These types are what the caller, the supervisor and the workers tell each other.

All three processes import this module, so it needs no Ray.
"""

import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pipe
from actors.procfs import Process
from pipe.errors import InputError, PipelineError
from pipe.formats.io.direct import FileStamp
from pipe.planning.hardware.host import Host, ModelFiles
from pipe.planning.plan import Plan
from pipe.transport.network import Network

Show = Callable[[str], None]  # takes what workers print, and an empty text as a sign of life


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
    model: str  # its name on other nodes; empty if they are to fetch it from the hub after planning
    nodes: tuple[str, ...] | None  # names or addresses, beside the caller's node; None is all
    gpus: bool
    lenient: bool = False  # nodes that are gone or unfit are left out, not refused
    earlier: Sequence[Host] = ()  # what the last survey found
    in_use: Collection[str] = ()  # the nodes with running workers, for which that still counts
    stamps: Mapping[str, Sequence[FileStamp]] = {}  # with which the nodes of these names first ran the model
    digest: str = ""  # of the model at the first survey
    banned: Mapping[str, str] = {}  # why these nodes are to be left out


class ClusterSurvey(NamedTuple):
    """This is what a survey found on the nodes."""

    hosts: list[Host]  # the caller's first; each with only what is free, or held by this launch
    inventory: str  # all nodes, in words
    listed: Collection[str] = ()  # the names of those that Ray takes for alive
    left_out: Mapping[str, str] = {}  # by name, why one that answers is not among the hosts


class FetchRequest(NamedTuple):
    """This says which shards of a hub model one node needs."""

    model: str
    shards: Sequence[int]
    stamps: Sequence[FileStamp]  # with which it first ran them


class Fetched(NamedTuple):
    """This describes a node's copy of a hub model, which may lack some shards."""

    path: str
    files: ModelFiles


def differing_copy(node: str, model: str, home: str) -> InputError:
    return InputError(
        f"node {node}: its copy of {model} differs from the one on {home}. Copy the same file to every node"
    )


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


class NewcomerFailed(WorkerFailure):
    """A plan did not start, and a node of it has never served. One without that node may."""


class RayLost(WorkerFailure):
    """One of Ray's servers was lost, or the supervisor's process. The next call starts or joins Ray anew."""


class ResourcesUnavailable(InputError):
    """What the plan needs is not to be had now. Another plan may fit, or the same one later."""

    def __init__(self, message: str, awaited: str = "the cluster's resources") -> None:
        super().__init__(message)
        self.awaited = awaited


class Supervision(Protocol):
    """This is the supervisor's interface, whether it runs in the caller's process or in its own.

    One thread calls the methods in turn. Any thread may call `close`, after which they raise.
    """

    def survey(self, request: SurveyRequest) -> ClusterSurvey: ...

    def nodes(self, names: Collection[str] | None, trusted: Collection[str]) -> frozenset[str]:
        """Returns the ids of the living nodes with these names, if they are `trusted` or answer now."""

    def fetch(self, plan: Plan, requests: Sequence[FetchRequest]) -> list[Fetched]:
        """Serves a request on each of the plan's hosts but the caller's."""

    def load(self, plan: Plan, network: Network) -> Loaded:
        """Reserves what the plan needs, and starts its workers."""

    def link(self, results_address: str) -> None:
        """Returns once every stage serves. The coordinator must have connected to the first."""

    def watch(self, seconds: float) -> None:
        """Raises WorkerFailure at the first sign of one. So do `survey` and `fetch`, while workers serve."""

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
