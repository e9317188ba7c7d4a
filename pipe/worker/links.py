"""Both runtimes load their stages and pools here, and join them and the coordinator into a loop of links."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from pipe.backends.backend import Storage
from pipe.backends.cpu.pooled import PooledExperts
from pipe.experts.cache import ExpertCache
from pipe.formats.io.checksums import record_at_load, recording
from pipe.formats.io.direct import ReadPolicy
from pipe.models.model import Model
from pipe.planning.plan import Plan
from pipe.program.rewrites import moe_layers, pool_program
from pipe.transport.link import LinkClosed, Listener, Receiver, Sender
from pipe.transport.network import Network
from pipe.transport.ring import RingListener
from pipe.worker.loading import named_failures
from pipe.worker.stage import Stage

_IDLE_SECONDS = 1.0


class LinkedStage:
    """This is a loaded stage that waits for its links. Upstream connects to `address`."""

    def __init__(
        self, plan: Plan, index: int, model: Model, cache: ExpertCache | None, network: Network
    ) -> None:
        self._plan, self._index, self._network = plan, index, network
        self.stage = Stage(plan, index, model, cache)
        host = plan.stages[index].host
        is_first_here = all(stage.host != host for stage in plan.stages[:index])
        self._checksummed = plan.hosts[host].reads if is_first_here else ReadPolicy()
        record_at_load(self._checksummed)
        self._listener = listen(plan, index, network)
        self.address = self._listener.address

    def serve(self, downstream_address: str, pool_address: str | None = None) -> None:
        """Opens its links and works until a neighbour goes. Closing them then ends the other neighbours."""
        with ExitStack() as links, suppress(LinkClosed):
            links.enter_context(recording(self._checksummed, self._is_busy))
            links.callback(self._listener.close)
            size = self._plan.links[self._index + 1]
            downstream = links.enter_context(closing(self._network.connect(downstream_address, size)))
            if pool_address:
                links.enter_context(closing(self.stage.join_pool(pool_address)))
            self.stage.serve(links.enter_context(closing(self._listener.accept())), downstream)

    def _is_busy(self) -> bool:
        interleaver = self.stage.interleaver
        if not interleaver:
            return False
        return interleaver.computing or time.monotonic() < interleaver.last_turn + _IDLE_SECONDS


class LinkedPool:
    """This is a host's loaded expert pool, which computes routed experts on the CPU for all its stages.

    Each of them connects to its own one of `addresses`.
    """

    def __init__(self, plan: Plan, host: int, model: Model, cache: ExpertCache) -> None:
        own, storage = plan.pool_on(host), Storage(plan.hosts[host].reads, cache)
        assert own
        layers = [layer for stage in plan.pooled_stages(host) for layer in plan.stages[stage].resident]
        program = pool_program(moe_layers(model.record(range(model.layer_count)), layers))
        with named_failures("the expert pool"):
            self.pool = PooledExperts(program, replace(plan.capacity, frames=1), own.threads, storage)
        self._size = own.mailboxes
        self._listeners = {index: RingListener() for index in plan.pooled_stages(host)}
        self.addresses = {index: listener.address for index, listener in self._listeners.items()}

    def serve(self) -> None:
        """Waits for all its stages to connect, and works until all have gone."""
        with ExitStack() as links, suppress(LinkClosed):
            for listener in self._listeners.values():
                links.callback(listener.close)
            stages = [links.enter_context(closing(each.accept())) for each in self._listeners.values()]
            self.pool.serve(stages, self._size)


def stage_peers(
    stages: Sequence[str], pools: Sequence[Mapping[int, str]], results: str
) -> list[tuple[str, str | None]]:
    """Returns the arguments of each stage's `serve`, from the addresses at which the workers listen."""
    pool_of = {stage: address for pool in pools for stage, address in pool.items()}
    return [(downstream, pool_of.get(index)) for index, downstream in enumerate([*stages[1:], results])]


def listen(plan: Plan, link: int, network: Network) -> Listener:
    """Returns the listener of a link. The one after the last stage leads back to the coordinator."""
    sender, receiver = [0, *(stage.host for stage in plan.stages), 0][link : link + 2]
    return network.listen(plan.links[link], None if sender == receiver else plan.hosts[receiver].address)


def coordinator_links(
    plan: Plan, first_address: str, results: Listener, network: Network
) -> tuple[Sender, Receiver]:
    """Returns the coordinator's link into the first stage, and its link from the last."""
    first_stage = network.connect(first_address, plan.links[0])
    try:
        return first_stage, results.accept()
    except BaseException:
        first_stage.close()
        raise
