"""Recovery keeps a coordinator supplied with workers. An epoch is one set of workers and links, and each
failure starts a new one, for as long as that may help.
"""

import logging
import mmap
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from actors.caller.replanning import plan_after_breakdown
from actors.protocol import ResourcesUnavailable, Supervision, WorkerFailure
from pipe.engine.coordinator import Coordinator
from pipe.engine.speculation.draft_model import DraftModel
from pipe.errors import InputError, PipelineError
from pipe.experts.cache import ExpertCache
from pipe.planning.plan import Plan
from pipe.transport.link import LinkClosed
from pipe.transport.network import Network
from pipe.worker.links import listen
from pipe.worker.loading import attach_cache, open_planned

MAX_ATTEMPTS = 3  # at one recovery
MAX_IDLE_BREAKDOWNS = 5  # in a row, each soon after the start and with no request to blame
SOON_SECONDS = 10.0
MEMORY_SECONDS = 600.0  # a second out-of-memory kill within this time is the last

log = logging.getLogger("pipe")


class Epoch:
    """Making one starts the workers and links them. If that raises WorkerFailure, they must be dismissed."""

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
        """Or any holder of `experts` would keep a dead cache's memory from the next. Its books stay."""
        if self.experts and self._arena:
            books = -(-self.experts.pages.books_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            with self._arena, suppress(OSError):
                self._arena.madvise(mmap.MADV_REMOVE, books)
            self._arena = None


def described(failure: WorkerFailure) -> str:
    advice = ": it was killed for want of memory. Free some, or lower --ram or -c"
    return f"{failure}{advice if failure.out_of_memory else ''}"


class Recovery:
    def __init__(
        self,
        supervision: Supervision,
        network: Network,
        epoch: Epoch,
        announce: Callable[[Plan], None],
        draft: DraftModel | None = None,
    ) -> None:
        self._supervision, self._network, self._epoch, self._announce = supervision, network, epoch, announce
        self._idle_breakdowns = 0
        self._ended_uses = epoch.experts.ended if epoch.experts else {}
        self._out_of_memory_at: float | None = None
        # The supervisor hears of a break from the workers, since closing the links stops them.
        self.coordinator = Coordinator(
            epoch.plan,
            epoch.first_stage,
            epoch.last_stage,
            epoch.experts,
            on_break=lambda cause: None,
            draft=draft,
        )

    def run(self) -> None:
        """Until the coordinator fails or is closed."""
        coordinator = self.coordinator
        try:
            while not coordinator.failure:
                self._outlast_an_epoch()
        except (InputError, PipelineError) as error:
            outage = coordinator.outage
            coordinator.fail(
                f"{outage}, and the pipeline could not be restarted: {error}" if outage else str(error)
            )
        except Exception as error:
            if not coordinator.failure:
                coordinator.fail(f"the supervisor failed: {type(error).__name__}: {error}")
                raise

    def _outlast_an_epoch(self) -> None:
        coordinator = self.coordinator
        started, served = time.monotonic(), coordinator.stats().micro_batches
        failure = self._supervision.watch()
        broke, heard = time.monotonic(), coordinator.outage
        if coordinator.failure:
            return
        if failure.unexplained and heard:
            failure.args = (
                heard.removesuffix(" died") + " lost a link" if heard.endswith(" died") else heard,
            )
        coordinator.interrupt(str(failure))
        coordinator.outage = str(failure)
        failure = self._supervision.dismiss(failure)
        if experts := self._epoch.experts:
            self._ended_uses[experts.epoch] = experts.uses()
        self._epoch.free_expert_cache()
        coordinator.outage = described(failure)
        stats = coordinator.stats()
        idle = stats.micro_batches == served and not (stats.running or stats.waiting)
        self._idle_breakdowns = self._idle_breakdowns + 1 if idle and broke - started < SOON_SECONDS else 0
        if self._idle_breakdowns == MAX_IDLE_BREAKDOWNS:
            raise PipelineError(f"it broke down {MAX_IDLE_BREAKDOWNS} times in a row while idle")
        self._restart(failure)
        if not coordinator.failure:
            log.info("the pipeline is back, after %.1f s", time.monotonic() - broke)

    def _restart(self, failure: WorkerFailure) -> None:
        for _ in range(MAX_ATTEMPTS):
            if failure.out_of_memory:
                self._count_out_of_memory()
            log.warning("%s; restarting the workers", described(failure))
            try:
                plan = plan_after_breakdown(self._supervision, self._epoch.plan, anew=failure.out_of_memory)
                if plan is not self._epoch.plan:
                    self._announce(plan)
                self._epoch = epoch = Epoch(self._supervision, plan, self._network)
            except WorkerFailure as again:
                failure = self._supervision.dismiss(again)
            except ResourcesUnavailable as refusal:
                failure = WorkerFailure(str(refusal))
            else:
                if epoch.experts:
                    epoch.experts.epoch, epoch.experts.ended = len(self._ended_uses), self._ended_uses
                self.coordinator.relink(plan, epoch.first_stage, epoch.last_stage, epoch.experts)
                return
        raise PipelineError(f"at the last of {MAX_ATTEMPTS} attempts, {described(failure)}")

    def _count_out_of_memory(self) -> None:
        before, self._out_of_memory_at = self._out_of_memory_at, time.monotonic()
        if before is not None and self._out_of_memory_at - before < MEMORY_SECONDS:
            raise PipelineError("memory ran out again after a restart")
