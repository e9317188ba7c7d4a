"""An actor group starts, watches and ends actors, in the supervisor's process. It notices dead and hung ones.

From its `load` on, each actor has one call under way, so its death is seen at once. Each answer is a
heartbeat, and those tell a hung worker from a slow one.
"""

import pickle
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from actors import procfs
from actors.cluster.nodes import Node
from actors.procfs import Activity
from actors.protocol import Heartbeat, HostGone, Show, SupervisorConfig, WorkerFailure
from actors.worker import actor
from actors.worker.runner import HEARTBEAT_SECONDS, Role
from pipe.errors import InputError, PipelineError

LATE_SECONDS = HEARTBEAT_SECONDS + 0.25  # then the worker's host is checked
SILENT_SECONDS = 3.0  # then, and as often, its process is looked at
STILL_SECONDS = 60.0  # one wait for a disk shows no progress either
STILL_LOADING_SECONDS = 600.0
GONE_SECONDS = 10.0  # a node that is back sooner keeps its workers, since TCP resumes by itself
# On a cluster, Ray may first have to install the job's runtime environment, for which it allows ten minutes.
START_SECONDS, START_SECONDS_ON_A_CLUSTER = 60.0, 660.0

_TICK_SECONDS = 0.25
_LOOK_SECONDS = 10.0
_END_SECONDS = 40.0
_REMINDER_SECONDS = 15.0


class HangDetector:
    """This judges from one worker's heartbeats whether it has hung."""

    def __init__(self, now: float, start_seconds: float = START_SECONDS) -> None:
        self.latest: Heartbeat | None = None
        self._start_seconds = start_seconds
        self._heard = self._looked = self._moved = now

    def hear(self, heartbeat: Heartbeat, now: float) -> None:
        before, self.latest = self.latest, heartbeat
        self._heard = self._looked = now
        same = before and (before.progress, before.cpu_seconds) == (heartbeat.progress, heartbeat.cpu_seconds)
        if not (same and (heartbeat.progress.computing if heartbeat.progress else heartbeat.result is None)):
            self._moved = now

    def is_late(self, now: float) -> bool:
        return now - self._heard > LATE_SECONDS

    def trouble(self, now: float, look: Callable[[], Activity]) -> str | None:
        """Returns how the worker has hung, or None.

        A long call that holds the GIL silences a worker too, so silence alone proves nothing.
        """
        if not self.latest:
            is_overdue = now - self._heard > self._start_seconds
            return f"was not started by Ray within {self._start_seconds:.0f} s" if is_overdue else None
        if self.latest.gpu_trouble:
            return self.latest.gpu_trouble
        if now - self._looked > SILENT_SECONDS:
            self._looked, seen = now, look()
            if seen == "stopped":
                return "hung: its process is stopped"
            if seen == "busy":
                self._moved = now
        limit = STILL_SECONDS if self.latest.progress else STILL_LOADING_SECONDS
        if now - self._moved > limit:
            return f"hung: it has made no progress for {limit:.0f} s"
        return None


cloudpickle.register_pickle_by_value(actor)


@dataclass(eq=False)
class Member:
    """A member is one actor of a group, with what was last heard from it."""

    name: str
    node: Node
    actor: Any
    optional: bool  # its failure is only noted
    hang_detector: HangDetector | None = None  # from its first call on
    result: Any = None
    next_call: tuple[Any, ...] = ("heartbeat",)
    failure: Exception | None = None

    @property
    def heartbeat(self) -> Heartbeat | None:
        return self.hang_detector.latest if self.hang_detector else None


class ActorGroup:
    """An actor group is a set of actors that start, are watched and end together."""

    def __init__(
        self, config: SupervisorConfig, installation: str, show: Show, closed: threading.Event
    ) -> None:
        self.members: list[Member] = []
        self.meanwhile: Callable[[], None] = lambda: None  # is called for as long as `until` waits
        self.now = 0.0  # leaves out the time for which this process did not listen
        self._config, self._installation, self._show, self._closed = config, installation, show, closed
        self._answers: queue.SimpleQueue[tuple[Member, Future[Heartbeat]]] = queue.SimpleQueue()
        self._next_reminder = _REMINDER_SECONDS
        self._silent_since: dict[str, float] = {}  # by node

    def add(
        self, kind: type, name: str, node: Node, strategy: object, gpu: str | None, optional: bool = False
    ) -> Member:
        """Starts an actor.

        It sees only the GPU whose UUID is `gpu`: none if that is empty, and all if None.
        """
        search_path = self._config.search_path if node.is_home else []
        environment = self._config.everywhere | (self._config.environment if node.is_home else {})
        if gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        remote: Any = ray.remote
        actor_class = remote(num_cpus=0, scheduling_strategy=strategy, enable_task_events=False)(kind)
        member = Member(name, node, actor_class.remote(search_path, environment), optional)
        self.members.append(member)
        return member

    def load(self, member: Member, loader: Callable[..., Role], *arguments: object) -> None:
        """Has a member run `loader`. One that has given its result can load something else."""
        expected = None if member.node.is_home else self._installation
        call = "load", expected, pickle.dumps(partial(loader, *arguments))
        if member.heartbeat:
            member.next_call, member.result = call, None
        else:
            seconds = START_SECONDS_ON_A_CLUSTER if self._config.address else START_SECONDS
            member.hang_detector = HangDetector(self.now, seconds)
            self._call(member, *call)

    def until(self, condition: Callable[[], object]) -> None:
        """Takes heartbeats until the condition holds, and raises the failure of any member meanwhile."""
        while not condition():
            if self._closed.is_set() or not ray.is_initialized():
                raise PipelineError("the pipeline was closed")
            began = time.monotonic()
            answered = None
            with suppress(queue.Empty):
                answered = self._answers.get(timeout=_TICK_SECONDS)
            self.now += min(time.monotonic() - began, 2 * _TICK_SECONDS)
            if answered:
                self._hear(*answered)
            if self._answers.empty():
                self._check()
                self.meanwhile()

    def late(self) -> list[Member]:
        present = (member for member in self.members if not member.failure)
        return [each for each in present if each.hang_detector and each.hang_detector.is_late(self.now)]

    def dismiss(self, wait: bool = True) -> bool:
        """Kills all members. Returns whether the kernel, short of memory, had killed one before."""
        members, self.members = self.members, []
        if not ray.is_initialized():  # any call after a program's ray.shutdown() would start Ray anew
            return False
        gone = {member.node.id for member in members if isinstance(member.failure, HostGone)}
        by_node: dict[str, list[tuple[Member, Heartbeat]]] = {}
        for member in sorted(members, key=lambda member: member.node.is_home):  # its turn blocks
            ray.kill(member.actor)
            if wait and member.heartbeat and member.node.id not in gone:
                by_node.setdefault(member.node.id, []).append((member, member.heartbeat))
        # Ray only asks a worker to end, and tells nobody when it has.
        ends = []
        for own in by_node.values():
            node, leaving = (
                own[0][0].node,
                [heartbeat.process for member, heartbeat in own if not member.failure],
            )
            before = [heartbeat.oom_kills for member, heartbeat in own if member.failure]
            ends.append(
                (node, before, node.run(procfs.end, [heartbeat.process for _, heartbeat in own], leaving))
            )
        counts = [(before, self._await(node, ended, _END_SECONDS) or 0) for node, before, ended in ends]
        return any(earlier < now for before, now in counts for earlier in before)

    def _call(self, member: Member, method: str, *arguments: object) -> None:
        answer = getattr(member.actor, method).remote(*arguments).future()
        answer.add_done_callback(lambda _: self._answers.put((member, answer)))

    def _hear(self, member: Member, answer: Future[Heartbeat]) -> None:
        try:
            heartbeat = answer.result()
        except RayError as error:
            self._fail(member, _explain(member, error))
            return
        assert member.hang_detector
        member.hang_detector.hear(heartbeat, self.now)
        self._silent_since.pop(member.node.id, None)
        if heartbeat.printed:
            self._show(heartbeat.printed)
        if member.result is None and member.next_call[0] != "load":
            member.result = heartbeat.result
        call, member.next_call = member.next_call, ("heartbeat",)
        self._call(member, *call)

    def _check(self) -> None:
        for member in {member.node.id: member for member in self.late()}.values():
            if self._is_gone(member.node):
                self._fail(member, _host_gone(member))
        present = {
            each: each.hang_detector for each in self.members if each.hang_detector and not each.failure
        }
        for member, detector in present.items():
            if trouble := detector.trouble(self.now, partial(self._look, member)):
                self._fail(member, WorkerFailure(f"{member.name} {trouble}"))
        if self.now > self._next_reminder:
            self._next_reminder = self.now + _REMINDER_SECONDS
            unheard = [member.name for member in self.late() if not member.heartbeat]
            self._show(f"waiting for {', '.join(unheard)} to start\n" if unheard else "")

    def _is_gone(self, node: Node) -> bool:
        since = self._silent_since.pop(node.id, time.monotonic())
        self._show("")
        if (outcome := node.probe()) == "silent":
            self._silent_since[node.id] = since
            return time.monotonic() - since > GONE_SECONDS
        return outcome == "refused"

    def _fail(self, member: Member, failure: Exception) -> None:
        member.failure = failure
        if not member.optional:
            raise failure

    def _look(self, member: Member) -> procfs.Activity:
        assert member.heartbeat
        seen = member.node.run(procfs.activity, member.heartbeat.process)
        return self._await(member.node, seen, _LOOK_SECONDS) or "busy"

    def _await(self, node: Node, answer: Future[Any], seconds: float) -> Any:
        """Returns the answer, or None if the node does not give it in time."""
        deadline = time.monotonic() + seconds
        with suppress(RayError):
            while time.monotonic() < deadline and (answer.done() or node.is_reachable()):
                self._show("")
                with suppress(TimeoutError):
                    return answer.result(1.0)
        return None


def _host_gone(member: Member) -> HostGone:
    return HostGone(f"{member.name} was lost: node {member.node} is gone")


def _explain(member: Member, error: RayError) -> Exception:
    if not isinstance(error, RayTaskError):
        if not member.node.is_reachable():
            return _host_gone(member)
        failure = WorkerFailure(f"{member.name} died")
        failure.out_of_memory = isinstance(error, OutOfMemoryError) or "low on memory" in str(error)
        return failure
    where = "" if member.node.is_home else f"node {member.node}: "
    if isinstance(error.cause, ImportError) and where:
        return InputError(f"{where}{error.cause}. Install the same pipe on every node, or ship a wheel")
    for kind in (InputError, PipelineError):
        if isinstance(error.cause, kind):
            return kind(f"{where}{error.cause}")
    return PipelineError(f"{member.name} failed: {type(error.cause).__name__}: {error.cause}")
