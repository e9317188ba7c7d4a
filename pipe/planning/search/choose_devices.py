"""This picks the stages' devices: those asked for, or the best there are, and CPUs if the GPUs overflow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipe.errors import InputError
from pipe.planning.cost.estimate import estimate
from pipe.planning.cost.model import Catalog
from pipe.planning.hardware.devices import MAX_STAGES, Device, parse_devices
from pipe.planning.hardware.machine import Machine
from pipe.planning.manual.resolve import resolve_manual
from pipe.planning.plan import Plan
from pipe.planning.search.build_plan import Sizes
from pipe.planning.search.choose_sizes import fit, smallest
from pipe.planning.search.limits import fits, gpu_excess, ram_excess
from pipe.planning.search.place_layers import Placement

_WORTH_A_DEVICE_LESS = (
    1.1  # in the speed of one sequence: more stages serve prefill and concurrent requests better
)
_NEAR_SECONDS = 2e-4  # for a token's hidden states, one way


class Found(NamedTuple):
    """This is a plan, with the placement and the sizes that it was made from."""

    placement: Placement
    sizes: Sizes
    plan: Plan


class Search:
    """A search tries sets of devices for one model on one machine."""

    def __init__(self, catalog: Catalog, machine: Machine) -> None:
        self.catalog, self.machine = catalog, machine
        self.named = parse_devices(machine.settings.devices)
        offered = self.named or machine.gpus() or self._processors()[:1]
        free = [site.limit_bytes + site.margin_bytes for site in machine.sites(offered)]
        self.manual = resolve_manual(catalog.model, machine.settings.manual, offered, free)
        if self.manual.stages is None and len(self.named) > catalog.model.layer_count:
            raise InputError(
                f"--devices names {len(self.named)} stages, but the model has only "
                f"{catalog.model.layer_count} layers, and each stage needs at least one"
            )

    def best(self) -> Found:
        """Returns the best plan that fits, or else the one that comes nearest."""
        for ranking in self._rankings():
            if found := self._best_leaders(ranking):
                return self._without_far_hosts(ranking, found) if self._is_free_to_choose else found
        return self.nearest()

    def nearest(self) -> Found:
        return min(self._smallest(), key=lambda found: (gpu_excess(found.plan), ram_excess(found.plan)))

    def can_fit(self) -> bool:
        return any(fits(found.plan) for found in self._smallest())

    @property
    def _is_free_to_choose(self) -> bool:
        return not self.named and self.manual.stages is None

    def _smallest(self) -> Iterator[Found]:
        for ranking in self._rankings():
            # One device alone spares the memory of Ray.
            for count in dict.fromkeys([len(ranking), 1] if self._is_free_to_choose else [len(ranking)]):
                for placement in self._placements(ranking[:count]):
                    yield Found(placement, *smallest(placement))

    def _rankings(self) -> list[list[Device]]:
        """Returns the kinds of pipeline to try, each with its best device first."""
        if self.manual.stages is not None:
            return [[device for device, _ in self.manual.stages]]
        if self.named:
            return [self.named]
        sites = [
            site
            for site in self.machine.sites(self.machine.gpus())
            if site.gpu and site.limit_bytes > site.gpu.context_bytes
        ]
        sites.sort(
            key=lambda site: (
                -_speed_class(site.gpu.memory_bytes_per_second if site.gpu else 0),
                -site.limit_bytes,
            )
        )
        most = min(self.catalog.model.layer_count, MAX_STAGES)
        return [
            ranking[:most] for ranking in ([site.device for site in sites], self._processors()) if ranking
        ]

    def _processors(self) -> list[Device]:
        hosts = self.machine.hosts
        order = sorted(range(len(hosts)), key=lambda host: (-hosts[host].cores, -hosts[host].free_bytes))
        usable = [host for host in order if hosts[host].cores] or order[:1]
        return [self.machine.device("cpu", host) for host in usable]

    def _best_leaders(self, ranking: Sequence[Device]) -> Found | None:
        """Drops the worst device for as long as that helps."""
        best = self._fit(ranking)
        for count in range(len(ranking) - 1, 0, -1) if self._is_free_to_choose else ():
            fewer = self._fit(ranking[:count])
            if not best or (fewer and self._is_better(fewer.plan, best.plan)):
                best = fewer
            elif self._is_like_the_best(ranking, count - 1) or not fewer:
                break
        return best

    def _without_far_hosts(self, ranking: Sequence[Device], best: Found) -> Found:
        """Drops the hosts behind the slowest links where that helps, however good their devices are."""
        links = (self.machine.link(0, site.host) for site in self.machine.sites(ranking))
        # Links within a factor of two of each other are alike.
        distances = [
            int(link.seconds(best.plan.row_bytes) / _NEAR_SECONDS).bit_length() if link else 0
            for link in links
        ]
        for reach in sorted(set(distances), reverse=True)[1:]:
            near = [device for device, far in zip(ranking, distances, strict=True) if far <= reach]
            if (found := self._best_leaders(near)) and self._is_better(found.plan, best.plan):
                best = found
        return best

    def _is_better(self, fewer: Plan, more: Plan) -> bool:
        speeds = [estimate(plan).decode_tokens_per_second for plan in (fewer, more)]
        # Where VRAM is short of experts, those that a GPU adds must make up for its speed.
        spills = fewer.pools and self.machine.settings.experts == "auto" and self.manual.host_experts is None
        margin = 1 if spills else _WORTH_A_DEVICE_LESS
        return fewer.context >= more.context and speeds[0] > margin * speeds[1]

    def _is_like_the_best(self, ranking: Sequence[Device], rank: int) -> bool:
        first, other = self.machine.sites([ranking[0], ranking[rank]])
        if first.gpu and other.gpu:
            return _speed_class(first.gpu.memory_bytes_per_second) == _speed_class(
                other.gpu.memory_bytes_per_second
            )
        return self.machine.cores(first.host) == self.machine.cores(other.host)

    def _fit(self, devices: Sequence[Device]) -> Found | None:
        """Returns a plan that fits these devices.

        A CPU stage behind the GPUs comes before a cramped context.
        """
        placements = self._placements(devices)
        for cramped in (False, True) if len(placements) > 1 else (True,):
            for placement in placements:
                if found := fit(placement, cramped):
                    return Found(placement, *found)
        return None

    def _placements(self, devices: Sequence[Device]) -> list[Placement]:
        machine, manual = self.machine, self.manual
        sites = machine.sites(devices)
        if self._is_free_to_choose:  # in the hosts' own order, so that few links cross the network
            sites = tuple(
                sorted(sites, key=lambda site: (site.host, len(site.device.name), site.device.name))
            )
        ranges = None if manual.stages is None else tuple(layers for _, layers in manual.stages)
        plain = Placement(self.catalog, machine, sites, ranges, manual.host_experts)
        if ranges or not all(site.gpu for site in sites):
            return [plain]
        hosts = dict.fromkeys(site.host for site in reversed(sites))
        processors = machine.sites([machine.device("cpu", host) for host in hosts])
        spare = min(self.catalog.model.layer_count, MAX_STAGES) - len(sites)
        counts = sorted({count for count in (1, len(processors)) if count <= spare})
        return [
            plain,
            *(replace(plain, sites=sites + processors[:count], overflow=count) for count in counts),
        ]


def _speed_class(bandwidth: float) -> int:
    """Returns a coarse class of bandwidth, since measurements of two like GPUs differ a little."""
    return int(bandwidth**2).bit_length()
