"""Recovery restarts the workers after each failure, for as long as that may help, and for a better plan.

It runs on a thread of the caller's process.
"""

import logging
import math
import mmap
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from actors.caller.replanning import Replanner
from actors.protocol import (
    HostGone,
    NewcomerFailed,
    RayLost,
    ResourcesUnavailable,
    Supervision,
    WorkerFailure,
)
from pipe.engine.coordinator import Coordinator
from pipe.engine.speculation.draft_model import DraftModel
from pipe.errors import InputError, PipelineError
from pipe.experts.cache import CacheRecord, ExpertCache
from pipe.planning.plan import Plan
from pipe.transport.link import LinkClosed
from pipe.transport.network import Network
from pipe.units import round_up
from pipe.worker.links import listen
from pipe.worker.loading import attach_cache, open_planned

MAX_ATTEMPTS = 3  # at one recovery
MAX_IDLE_FAILURES = 5  # in a row, each soon after the start and with no request to blame
SOON_SECONDS = 10.0
MEMORY_SECONDS = 600.0  # a second out-of-memory kill within this time is the last
POLL_SECONDS = 1.0  # for nodes that come, and for an idle moment
_RETRY_SECONDS = 5.0  # while no node comes
_FREEING_SECONDS = 15.0  # for which memory that was ours is waited for

log = logging.getLogger("pipe")


class LinkedWorkers:
    """This is one start of a plan's workers, with the caller's links to them. Each restart makes a new one.

    If the constructor raises WorkerFailure, the workers must be dismissed.
    """

    def __init__(self, supervision: Supervision, plan: Plan, network: Network) -> None:
        self.plan = plan
        self.experts: ExpertCache | None = None
        self._arena: mmap.mmap | None = None
        loaded = supervision.load(plan, network)
        model = open_planned(plan) if loaded.cache_address else None
        with closing(listen(plan, len(plan.stages), network)) as results:
            try:
                if model:
                    self.experts = attach_cache(plan, model, loaded.cache_address)
                    with Path(loaded.cache_address).open("r+b") as file:
                        self._arena = mmap.mmap(file.fileno(), 0)
                self.first_stage = network.connect(loaded.address, plan.links[0])
            except (OSError, PipelineError) as error:
                raise WorkerFailure(f"{plan.stage_name(0)} could not be linked: {error}") from error
            try:
                supervision.link(results.address)
                self.last_stage = results.accept()
            except BaseException as error:
                self.first_stage.close()
                if isinstance(error, LinkClosed):
                    raise WorkerFailure(f"{plan.stage_name(len(plan.stages) - 1)} died") from error
                raise

    def free_expert_cache(self) -> None:
        """Frees a dead expert cache's pages, and keeps its page table.

        Otherwise any holder of `experts` would keep that memory from the next cache.
        """
        if self.experts and self._arena:
            table_bytes = round_up(self.experts.pages.table_bytes, mmap.PAGESIZE)
            with self._arena, suppress(OSError):
                if self.experts.slots:
                    self._arena.madvise(mmap.MADV_REMOVE, table_bytes)
            self._arena = None


def described(failure: WorkerFailure) -> str:
    advice = ": it was killed for want of memory. Free some, or lower --ram or -c"
    return f"{failure}{advice if failure.out_of_memory else ''}"


class Recovery:
    """This makes the coordinator, and links it to new workers whenever the old ones fail."""

    def __init__(
        self,
        supervision: Supervision,
        replanner: Replanner,
        network: Network,
        workers: LinkedWorkers,
        announce: Callable[[Plan], None],
        draft: DraftModel | None = None,
    ) -> None:
        self._supervision, self._replanner, self._network = supervision, replanner, network
        self._workers, self._announce = workers, announce
        self._idle_failures, self._cause = 0, ""
        self._better: Plan | None = None  # for the next restart
        self._ended_caches = workers.experts.ended if workers.experts else {}
        self._out_of_memory_at: float | None = None
        # The supervisor hears of a break from the workers, since closing the links stops them.
        self.coordinator = Coordinator(
            workers.plan,
            workers.first_stage,
            workers.last_stage,
            workers.experts,
            on_break=lambda cause: None,
            draft=draft,
        )

    def run(self) -> None:
        """Recovers from failures until the coordinator fails for good or is closed."""
        coordinator = self.coordinator
        try:
            while not coordinator.failure:
                started, served = time.monotonic(), coordinator.stats().micro_batches
                try:
                    self._serve_until_idle_with_a_better_plan()
                except WorkerFailure as failure:
                    self._recover(failure, is_soon=time.monotonic() < started + SOON_SECONDS, served=served)
                else:
                    self._cause = "the pipeline is moving to a better plan"
                    coordinator.interrupt(self._cause)
                    self._dismiss(WorkerFailure(self._cause))
                    self._restart(out_of_memory=False)
        except (InputError, PipelineError) as error:
            cause = f"{self._cause}, and the pipeline could not be restarted: " if coordinator.outage else ""
            coordinator.fail(f"{cause}{error}")
        except Exception as error:
            if not coordinator.failure:
                coordinator.fail(f"the supervisor failed: {type(error).__name__}: {error}")
                raise

    def _serve_until_idle_with_a_better_plan(self) -> None:
        plan = self._workers.plan
        self._replanner.nodes.note_serving(plan)
        while not self._better or self.coordinator.longest_request():
            self._supervision.watch(POLL_SECONDS if plan.address else math.inf)
            if not self._better and (better := self._replanner.improved(plan)):
                log.info("a node has come that gives a better plan, which starts at the next idle moment")
                self._better = better

    def _recover(self, failure: WorkerFailure, is_soon: bool, served: int) -> None:
        coordinator = self.coordinator
        if coordinator.failure:
            return
        if failure.unexplained and (heard := coordinator.outage):
            failure.args = (
                heard.removesuffix(" died") + " lost a link" if heard.endswith(" died") else heard,
            )
        coordinator.interrupt(str(failure))
        coordinator.outage = self._cause = str(failure)
        failure = self._dismiss(failure)
        coordinator.outage = self._cause = described(failure)
        if isinstance(failure, HostGone | RayLost):
            coordinator.acquit()
        stats = coordinator.stats()
        idle = stats.micro_batches == served and not (stats.running or stats.waiting)
        is_futile = idle and is_soon and not isinstance(failure, HostGone)
        self._idle_failures = self._idle_failures + 1 if is_futile else 0
        if self._idle_failures == MAX_IDLE_FAILURES:
            raise PipelineError(f"it broke down {MAX_IDLE_FAILURES} times in a row while idle")
        self._note(failure)
        self._restart(failure.out_of_memory)

    def _dismiss(self, failure: WorkerFailure) -> WorkerFailure:
        failure = self._supervision.dismiss(failure)
        if experts := self._workers.experts:
            self._ended_caches[experts.epoch] = CacheRecord(experts.stats(), experts.uses())
        self._workers.free_expert_cache()
        return failure

    def _restart(self, out_of_memory: bool) -> None:
        """Starts workers for the same plan, or for another if need be, and waits for what that lacks."""
        coordinator, began, attempts = self.coordinator, time.monotonic(), 0
        timeout = self._workers.plan.settings.recovery_timeout
        while not coordinator.failure:
            waited = time.monotonic() - began
            is_last_try, settles = waited >= timeout, waited >= min(timeout, _FREEING_SECONDS)
            least_context = 0 if is_last_try else coordinator.longest_request() + 1
            plan, self._better = self._better or self._workers.plan, None
            try:
                self._start(self._replanner.after_failure(plan, out_of_memory, least_context, settles))
            except WorkerFailure as again:
                failure = self._supervision.dismiss(again)
                out_of_memory |= failure.out_of_memory
                attempts += is_last_try or not isinstance(failure, HostGone | NewcomerFailed)
                if attempts == MAX_ATTEMPTS:
                    raise PipelineError(f"at the last of {attempts} attempts, {described(failure)}") from None
                self._note(failure)
            except ResourcesUnavailable as lack:
                if is_last_try:
                    raise PipelineError(
                        f"after a wait of {timeout} s for {lack.awaited} (--recovery-timeout), {lack}"
                    ) from None
                self._wait(lack, began + timeout)
            else:
                log.info("the pipeline is back, after %.1f s", time.monotonic() - began)
                return

    def _start(self, plan: Plan) -> None:
        if plan is not self._workers.plan:
            self._announce(plan)
        try:
            self._workers = workers = LinkedWorkers(self._supervision, plan, self._network)
        except (InputError, PipelineError) as error:
            if self.coordinator.failure or not self._replanner.nodes.ban_newcomers(plan, str(error)):
                raise
            raise (error if isinstance(error, HostGone) else NewcomerFailed(str(error))) from None
        if workers.experts:
            workers.experts.epoch, workers.experts.ended = len(self._ended_caches), self._ended_caches
        self.coordinator.relink(plan, workers.first_stage, workers.last_stage, workers.experts)

    def _wait(self, lack: ResourcesUnavailable, deadline: float) -> None:
        """Returns once another try may succeed."""
        outage = f"{self._cause}; waiting for {lack.awaited}"
        if outage != self.coordinator.outage:
            self.coordinator.outage = outage
            log.warning("waiting up to %.0f s for %s: %s", deadline - time.monotonic(), lack.awaited, lack)
        end = min(time.monotonic() + _RETRY_SECONDS, deadline)
        while time.monotonic() < end and not self.coordinator.failure:
            time.sleep(POLL_SECONDS)
            with suppress(RayLost, ResourcesUnavailable):  # the next try says so
                if self._workers.plan.address and self._replanner.nodes.have_changed():
                    return

    def _note(self, failure: WorkerFailure) -> None:
        if failure.out_of_memory:
            self._count_out_of_memory()
        log.warning("%s; restarting the workers", described(failure))

    def _count_out_of_memory(self) -> None:
        before, self._out_of_memory_at = self._out_of_memory_at, time.monotonic()
        if before is not None and self._out_of_memory_at - before < MEMORY_SECONDS:
            raise PipelineError("memory ran out again after a restart")
