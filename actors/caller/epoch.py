"""The caller's side of one set of workers and links."""

import mmap
from contextlib import closing, suppress
from pathlib import Path

from actors.protocol import Breakdown, Supervision
from pipe.errors import PipelineError
from pipe.experts.cache import ExpertCache
from pipe.planning.plan import Plan
from pipe.transport.link import LinkClosed
from pipe.transport.network import Network
from pipe.worker.links import listen
from pipe.worker.loading import attach_cache, open_planned


class Epoch:
    """Making one starts the workers and links them. If that raises Breakdown, they must be dismissed."""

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
                raise Breakdown(f"{plan.stage_name(0)} could not be linked: {error}") from error
            try:
                supervision.link(results.address)
                self.last_stage = results.accept()
            except BaseException as error:
                self.first_stage.close()
                if isinstance(error, LinkClosed):
                    raise Breakdown(f"{plan.stage_name(len(plan.stages) - 1)} died") from error
                raise

    def free_expert_cache(self) -> None:
        """Or any holder of `experts` would keep a dead cache's memory from the next. Its books stay."""
        if self.experts and self._arena:
            books = -(-self.experts.pages.books_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            with self._arena, suppress(OSError):
                self._arena.madvise(mmap.MADV_REMOVE, books)
            self._arena = None
