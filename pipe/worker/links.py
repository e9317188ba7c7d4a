"""How every runtime joins its stages and the coordinator into one loop of links."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from pipe.planning.plan import Plan
from pipe.protocol.messages import PoolHello, receive, send, unexpected
from pipe.transport.link import LinkClosed, LinkSize, Listener, Receiver, Sender
from pipe.transport.network import Network
from pipe.transport.ring import RingListener, RingSender
from pipe.worker.expert_pool import ExpertPool, RingExpertClient
from pipe.worker.stage import Stage


class LinkedStage:
    """A loaded stage that waits for its links. Upstream connects to `address`."""

    def __init__(self, plan: Plan, index: int, stage: Stage, network: Network) -> None:
        self._plan, self._index, self.stage, self._network = plan, index, stage, network
        self._listener = listen(plan, index, network)
        self.address = self._listener.address

    def serve(self, downstream_address: str, pool_address: str | None = None) -> None:
        """Closing the links at the end also ends the neighbours."""
        with ExitStack() as links, suppress(LinkClosed):
            links.callback(self._listener.close)
            size = self._plan.links[self._index + 1]
            downstream = links.enter_context(closing(self._network.connect(downstream_address, size)))
            pool = self._join_pool(pool_address, links) if pool_address else None
            self.stage.serve(links.enter_context(closing(self._listener.accept())), downstream, pool)

    def _join_pool(self, address: str, links: ExitStack) -> RingExpertClient:
        size = _pool_link(self._plan, self._plan.stages[self._index].host)
        requests = links.enter_context(closing(RingSender(address, size)))
        listener = links.enter_context(closing(RingListener()))
        send(requests, PoolHello(listener.address))
        return RingExpertClient(requests, links.enter_context(closing(listener.accept())))


class LinkedPool:
    """A loaded pool that waits for its stages. Each connects to its own one of the `addresses`."""

    def __init__(self, plan: Plan, host: int, pool: ExpertPool) -> None:
        self._size, self.pool = _pool_link(plan, host), pool
        self._listeners = {index: RingListener() for index in plan.pooled_stages(host)}
        self.addresses = {index: listener.address for index, listener in self._listeners.items()}

    def serve(self) -> None:
        with ExitStack() as links, suppress(LinkClosed):
            stages: dict[Receiver, Sender] = {}
            for listener in self._listeners.values():
                links.callback(listener.close)
            for listener in self._listeners.values():
                requests = links.enter_context(closing(listener.accept()))
                if not isinstance(hello := receive(requests), PoolHello):
                    raise unexpected(hello)
                stages[requests] = links.enter_context(closing(RingSender(hello.reply_address, self._size)))
            self.pool.serve(stages)


def _pool_link(plan: Plan, host: int) -> LinkSize:
    pool = plan.pool_on(host)
    assert pool
    return pool.link


def downstream_addresses(stage_addresses: Sequence[str], results_address: str) -> list[str]:
    """Where each stage sends its output."""
    return [*stage_addresses[1:], results_address]


def listen(plan: Plan, link: int, network: Network) -> Listener:
    """At the receiving end of a link. The one after the last stage leads back to the coordinator."""
    sender, receiver = [0, *(stage.host for stage in plan.stages), 0][link : link + 2]
    return network.listen(plan.links[link], None if sender == receiver else plan.hosts[receiver].address)


def coordinator_links(
    plan: Plan, first_address: str, results: Listener, network: Network
) -> tuple[Sender, Receiver]:
    first_stage = network.connect(first_address, plan.links[0])
    try:
        return first_stage, results.accept()
    except BaseException:
        first_stage.close()
        raise
