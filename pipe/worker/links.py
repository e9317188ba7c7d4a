"""Both runtimes load their stages and pools here, and join them and the coordinator into a loop of links."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress

from pipe.experts.cache import ExpertCache
from pipe.models.model import Model
from pipe.planning.plan import Plan
from pipe.protocol.messages import PoolHello, receive, send, unexpected
from pipe.transport.link import LinkClosed, LinkSize, Listener, Receiver, Sender
from pipe.transport.network import Network
from pipe.transport.ring import RingListener, RingSender
from pipe.worker.expert_pool import ExpertPool, RingExpertClient
from pipe.worker.stage import Stage


class LinkedStage:
    """This is a loaded stage that waits for its links. Upstream connects to `address`."""

    def __init__(
        self, plan: Plan, index: int, model: Model, cache: ExpertCache | None, network: Network
    ) -> None:
        self._plan, self._index, self._network = plan, index, network
        self.stage = Stage(plan, index, model, cache)
        self._listener = listen(plan, index, network)
        self.address = self._listener.address

    def serve(self, downstream_address: str, pool_address: str | None = None) -> None:
        """Opens its links and works until a neighbour goes. Closing them then ends the other neighbours."""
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
    """This is a host's loaded expert pool. Each of its stages connects to its own one of `addresses`."""

    def __init__(self, plan: Plan, host: int, model: Model, cache: ExpertCache) -> None:
        self._size, self.pool = _pool_link(plan, host), ExpertPool(plan, host, model, cache)
        self._listeners = {index: RingListener() for index in plan.pooled_stages(host)}
        self.addresses = {index: listener.address for index, listener in self._listeners.items()}

    def serve(self) -> None:
        """Waits for all its stages to connect, and works until all have gone."""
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
