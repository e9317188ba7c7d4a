"""This applies the settings to the hosts' devices: it caps them, or imagines ones that are not here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from pipe.backends.cuda.device.discovery import Gpu
from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.planning.cost.time import CpuRates, Speed
from pipe.planning.hardware.devices import Device, gpu_index, named_gpus, parse_devices
from pipe.planning.hardware.disk import DISK_BYTES_PER_SECOND
from pipe.planning.hardware.gpu_models import imagined_gpu
from pipe.planning.hardware.host import Host, ModelFiles, files_of, probe_host
from pipe.planning.hardware.measured import cpu_rates
from pipe.settings import Settings
from pipe.transport.speed import LinkSpeed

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

    def __init__(self, hosts: Sequence[Host], settings: Settings, checkpoint: Checkpoint) -> None:
        """Takes this machine if there are no `hosts`, and the checkpoint's files where a host names none."""
        hosts = hosts or [this_host(settings, checkpoint)]
        self.hosts, self.settings, self._checkpoint = list(hosts), settings, checkpoint
        self.files: list[ModelFiles] = [host.files or files_of(checkpoint, measures=False) for host in hosts]
        self.is_cluster = bool(settings.address or hosts[0].node or len(hosts) > 1)
        if self.is_cluster and settings.runtime == "local":
            raise InputError("a cluster needs Ray, which --runtime local does not use")

    def asked(self, settings: Settings) -> "Machine":
        """Returns the same hardware under other settings."""
        hosts = [replace(host, files=files) for host, files in zip(self.hosts, self.files, strict=True)]
        return Machine(hosts, settings, self._checkpoint)

    def budget(self, host: int) -> int:
        ram, own = self.settings.ram, self.hosts[host]
        if ram is None:
            return own.default_budget
        return ram if self.settings.imagine else min(ram, own.most_bytes)

    @cached_property
    def _described_cores(self) -> int | None:
        """Returns -t, if the flags describe any other part of a machine too."""
        settings = self.settings
        if not (settings.imagine and settings.threads):
            return None
        gpus = [device for device in parse_devices(settings.devices) if device.name != "cpu"]
        parts = settings.ram, settings.ram_speed, settings.pcie_speed, settings.disk_speed
        return settings.threads if any(parts) or any(site.imagined for site in self.sites(gpus)) else None

    def cores(self, host: int) -> int:
        return max(self.hosts[host].cores, self._described_cores or 1)

    def measured_rates(self, host: int) -> CpuRates | None:
        """Returns what was measured of a host, unless -t describes a CPU with more cores."""
        return self.hosts[host].rates if self.cores(host) == self.hosts[host].cores else None

    def cpu_rates(self, host: int) -> CpuRates:
        cores = self.cores(host)
        rates = self.measured_rates(host) or CpuRates.assumed(cores, self.hosts[host].instruction_set)
        if given := self.settings.ram_speed:
            per_core = given / (self._described_cores or cores)
            return rates._replace(ram_bytes=given, core_bytes=max(rates.core_bytes, per_core))
        return rates

    def cpu_speed(self, host: int, threads: int) -> Speed:
        return Speed.of_cpu(threads, self.cores(host), self.cpu_rates(host))

    def disk_speed(self, host: int) -> float:
        files = self.files[host]
        return self.settings.disk_speed or files.disk_speed or DISK_BYTES_PER_SECOND[files.disk]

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
        index = gpu_index(device.name)
        gpu = next((gpu for gpu in self.hosts[host].survey.gpus if gpu.index == index), None)
        size = sum(cap for cap in caps if cap) if all(caps) else 0
        is_larger = size > (gpu.total_bytes if gpu else 0)
        if imagined := self.settings.imagine and bool(device.model or is_larger):
            if gpu and not device.model:
                gpu = replace(gpu, free_bytes=size, total_bytes=size)
            else:
                gpu = imagined_gpu(index, (device.cap_bytes or size) if device.model else size, device.model)
        gpu = gpu or self._require_gpu(device, host, index)
        if pcie := self.settings.pcie_speed:
            staged = min(gpu.staged_bytes_per_second, pcie)
            gpu = replace(gpu, pcie_bytes_per_second=pcie, staged_bytes_per_second=staged)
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
            hint = f"`pipe plan --devices {device.label}=24GiB` plans for a GPU that is not here"
            raise InputError(f"{error}. {self._nodes() if self.is_cluster else hint}") from None

    def _nodes(self) -> str:
        nodes = (f"{host.name} ({host.address}): {_inventory(host)}" for host in self.hosts)
        return f"The cluster has {'; '.join(nodes)}"


def _inventory(host: Host) -> str:
    return ", ".join([f"cpu ({host.cores} free cores)", *(f"cuda:{gpu.index}" for gpu in host.survey.gpus)])


def this_host(settings: Settings, checkpoint: Checkpoint) -> Host:
    """Surveys this machine. Its speeds are measured where they matter: for `pipe plan`, and beside a GPU."""
    host = probe_host(gpus=named_gpus(settings.devices))
    if measures := settings.imagine or bool(host.survey.gpus):
        room = min(settings.ram or host.free_bytes, host.free_bytes) // 2
        host = replace(host, rates=host.rates or cpu_rates(host.cores, host.total_bytes, room))
    return replace(host, files=files_of(checkpoint, measures=measures and not settings.disk_speed))
