"""This applies the settings to the hosts' devices: it caps them, or imagines ones that are not here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from pipe.backends.cuda.device.discovery import Gpu
from pipe.errors import InputError
from pipe.planning.cost.time import Speed
from pipe.planning.hardware.devices import Device
from pipe.planning.hardware.host import Host, ModelFiles, probe_files
from pipe.settings import Settings
from pipe.transport.speed import LinkSpeed

IMAGINED_BANDWIDTH, IMAGINED_PCIE_BANDWIDTH, _IMAGINED_STAGED_BANDWIDTH = 500e9, 12e9, 6e9
_IMAGINED_MATMUL_FLOPS, _IMAGINED_DOT_OPS, _IMAGINED_FLOAT_FLOPS = 50e12, 50e12, 25e12
_IMAGINED_CONTEXT_BYTES = 400 << 20
_ASSUMED_LINK = LinkSpeed(2.5e-4, 1e8)  # gigabit Ethernet, for a link that could not be measured
_MARGIN_BYTES, _MOST_MARGIN_SHARE = 512 << 20, 1 / 16


@dataclass(frozen=True)
class Site:
    """A site is the device on which one stage is to run, with the memory that it may take there."""

    device: Device
    host: int
    backend: str
    limit_bytes: int  # for this stage
    device_bytes: int  # for all that runs on its device
    gpu: Gpu | None = None
    margin_bytes: int = 0  # already taken off both limits
    imagined: bool = False

    @property
    def place(self) -> tuple[int, str]:
        return self.host, self.device.name


def hosts_of(sites: Sequence[Site]) -> list[int]:
    """Returns the coordinator's host, and those with a stage."""
    return list(dict.fromkeys([0, *(site.host for site in sites)]))


class Machine:
    """A machine is all the hardware that a plan is for, on one host or several."""

    def __init__(self, hosts: Sequence[Host], settings: Settings, shards: Sequence[Path]) -> None:
        """Takes `shards` as the model's files on hosts that name none of their own."""
        self.hosts, self.settings = list(hosts), settings
        self.files: list[ModelFiles] = [host.files or probe_files(shards) for host in hosts]
        self.is_cluster = bool(settings.address or hosts[0].node or len(hosts) > 1)
        if self.is_cluster and settings.runtime == "local":
            raise InputError("a cluster needs Ray, which --runtime local does not use")

    def asked(self, settings: Settings) -> "Machine":
        """Returns the same hardware under other settings."""
        hosts = [replace(host, files=files) for host, files in zip(self.hosts, self.files, strict=True)]
        return Machine(hosts, settings, ())

    def budget(self, host: int) -> int:
        ram, own = self.settings.ram, self.hosts[host]
        if ram is None:
            return own.default_budget
        return ram if self.settings.imagine else min(ram, own.most_bytes)

    def is_elsewhere(self, host: int) -> bool:
        return self.settings.imagine and self.budget(host) > self.hosts[host].total_bytes

    def cores(self, host: int) -> int:
        """Returns a host's cores. For a machine that is not here, -t tells how many."""
        return max(self.hosts[host].cores, (self.is_elsewhere(host) and self.settings.threads) or 1)

    def cpu_speed(self, host: int, threads: int) -> Speed:
        return Speed.of_cpu(threads, self.cores(host), self.hosts[host].instruction_set)

    def link(self, one: int, other: int) -> LinkSpeed | None:
        """Returns the speed between two hosts, or None if they are the same."""
        if one == other:
            return None
        ends = self.hosts[one], self.hosts[other]
        if measured := ends[0].links.get(ends[1].node) or ends[1].links.get(ends[0].node):
            return measured
        if not (one and other):
            return _ASSUMED_LINK
        legs = [leg for host in (one, other) if (leg := self.link(0, host))]
        return LinkSpeed(max(leg.latency_seconds for leg in legs), min(leg.bytes_per_second for leg in legs))

    def link_speeds(self, sites: Sequence[Site]) -> tuple[LinkSpeed | None, ...]:
        return tuple(self.link(*ends) for ends in pairwise([0, *(site.host for site in sites), 0]))

    def gpus(self) -> list[Device]:
        return [
            self.device(f"cuda:{gpu.index}", number)
            for number, host in enumerate(self.hosts)
            for gpu in host.survey.gpus
        ]

    def device(self, name: str, host: int) -> Device:
        own = self.hosts[host]
        unique = [other.name for other in self.hosts].count(own.name) == 1
        return Device(
            name, node="" if not host else own.name if unique and own.name else own.address or own.node
        )

    def sites(self, devices: Sequence[Device]) -> tuple[Site, ...]:
        places = [(self._host_of(device), device.name) for device in devices]
        gpus = list(dict.fromkeys(place for place in places if place[1] != "cpu"))
        sites = []
        for device, (host, name) in zip(devices, places, strict=True):
            if name == "cpu":
                backend, budget = "cpu" if self.settings.backend == "auto" else "torch", self.budget(host)
                sites.append(Site(device, host, backend, min(device.cap_bytes or budget, budget), budget))
            else:
                caps = [
                    other.cap_bytes for other, at in zip(devices, places, strict=True) if at == (host, name)
                ]
                sites.append(self._gpu_site(device, host, caps, gpus.index((host, name))))
        return tuple(sites)

    def _gpu_site(self, device: Device, host: int, caps: list[int | None], number: int) -> Site:
        index = int(device.name.removeprefix("cuda:"))
        gpu = next((gpu for gpu in self.hosts[host].survey.gpus if gpu.index == index), None)
        size = sum(cap for cap in caps if cap) if all(caps) else 0
        if imagined := self.settings.imagine and size > (gpu.total_bytes if gpu else 0):
            gpu = _imagined_gpu(index, size, like=gpu)
        gpu = gpu or self._require_gpu(device, host, index)
        own = min(device.cap_bytes or gpu.free_bytes, gpu.free_bytes)
        margins = self.settings.fit_target or (min(_MARGIN_BYTES, int(own * _MOST_MARGIN_SHARE)),)
        margin = margins[min(number, len(margins) - 1)]
        backend = "cuda" if self.settings.backend == "auto" else "torch"
        limits = max(own - margin, 0), max(gpu.free_bytes - margin, 0)
        return Site(device, host, backend, *limits, gpu, margin, imagined)

    def _host_of(self, device: Device) -> int:
        if not device.node:
            return 0
        asked = device.node.lower()
        found = [
            number
            for number, host in enumerate(self.hosts)
            if asked in (host.name.lower(), host.name.lower().partition(".")[0], host.address, host.node)
        ]
        if len(found) == 1:
            return found[0]
        if not self.is_cluster:
            raise InputError(
                f"--devices names the node {device.node[:80]!r}, but there is no cluster. Give --address"
            )
        problem = f"{len(found)} nodes go by" if found else "there is no node"
        raise InputError(f"--devices: {problem} {device.node[:80]!r}. {self._nodes()}")

    def _require_gpu(self, device: Device, host: int, index: int) -> Gpu:
        try:
            return self.hosts[host].survey.gpu(index, device.label)
        except InputError as error:
            hint = f"`pipe plan --devices {device.label}=24GiB` plans for a card that is not here"
            raise InputError(f"{error}. {self._nodes() if self.is_cluster else hint}") from None

    def _nodes(self) -> str:
        nodes = (f"{host.name} ({host.address}): {_inventory(host)}" for host in self.hosts)
        return f"The cluster has {'; '.join(nodes)}"


def _inventory(host: Host) -> str:
    return ", ".join([f"cpu ({host.cores} free cores)", *(f"cuda:{gpu.index}" for gpu in host.survey.gpus)])


def _imagined_gpu(index: int, size: int, like: Gpu | None) -> Gpu:
    if like:
        return replace(like, free_bytes=size, total_bytes=size)
    return Gpu(
        index=index,
        uuid="",
        name="imagined",
        free_bytes=size,
        total_bytes=size,
        context_bytes=_IMAGINED_CONTEXT_BYTES,
        memory_bytes_per_second=IMAGINED_BANDWIDTH,
        pcie_bytes_per_second=IMAGINED_PCIE_BANDWIDTH,
        staged_bytes_per_second=_IMAGINED_STAGED_BANDWIDTH,
        matmul_flops=_IMAGINED_MATMUL_FLOPS,
        dot_ops=_IMAGINED_DOT_OPS,
        float_flops=_IMAGINED_FLOAT_FLOPS,
        capability=(8, 6),
    )
