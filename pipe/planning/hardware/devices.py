"""These functions parse --devices."""

import re
from dataclasses import dataclass

from pipe.errors import InputError
from pipe.planning.hardware.gpu_models import GPU_MODELS, gpu_model_named
from pipe.units import parse_size

MAX_STAGES = 64
_NAME = re.compile(r"cpu|cuda(?::?(\d{1,3}))?", re.ASCII)
_LIKE_A_SIZE = re.compile(r"\s*[-\d.]+\s*([kmgt]i?b?|b)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Device:
    """A device is one entry of --devices, and runs one stage."""

    name: str  # "cpu" or "cuda:N"
    cap_bytes: int | None = None
    node: str = ""  # a host's name or address; without one, the coordinator's host
    model: str = ""  # of the GPU, if it is named; its VRAM is then the cap

    @property
    def label(self) -> str:
        return f"{self.node}/{self.name}" if self.node else self.name

    @property
    def entry(self) -> str:
        if self.cap_bytes is None:
            return self.label
        size = f"{self.cap_bytes}B" if self.cap_bytes % (1 << 30) else f"{self.cap_bytes >> 30}GiB"
        return f"{self.label}={self.model or size}"


def parse_devices(text: str) -> list[Device]:
    """Returns the devices in the order of their stages, or none for auto."""
    if text.strip().lower() == "auto":
        return []
    if text.strip().lower() == "none":  # llama.cpp's word for no GPU
        return [Device("cpu")]
    entries = text.strip().removesuffix(",").split(",")
    if len(entries) > MAX_STAGES:
        raise InputError(f"--devices names {len(entries)} stages; the limit is {MAX_STAGES}")
    return [_parse_device(entry) for entry in entries]


def wants_gpus(text: str) -> bool:
    return named_gpus(text) != set()


def named_gpus(text: str) -> set[int] | None:
    """Returns the N of each cuda:N, or None for auto, which may use any."""
    devices = parse_devices(text)
    indices = {gpu_index(device.name) for device in devices if device.name != "cpu"}
    return indices if devices else None


def device_name(text: str) -> str | None:
    """Returns "cpu" or "cuda:N" for any spelling of a device, such as CUDA1, and None for other text."""
    if not (match := _NAME.fullmatch(text.strip().lower())):
        return None
    return "cpu" if match[0] == "cpu" else f"cuda:{int(match[1] or 0)}"


def gpu_index(name: str) -> int:
    """Returns the N of cuda:N."""
    return int(name.removeprefix("cuda:"))


def _parse_device(entry: str) -> Device:
    place, capped, size = entry.partition("=")
    node, _, typed = place.rpartition("/")
    if not (name := device_name(typed)):
        raise InputError(
            f"--devices: {entry.strip()[:80]!r} is not a device. "
            "Write cpu or cuda:N for each stage, with commas between, as in cuda:0,cuda:1=rtx3090"
        )
    if name != "cpu" and (model := gpu_model_named(size)):
        return Device(name, GPU_MODELS[model].gib << 30, node.strip(), model)
    if name != "cpu" and capped and not _LIKE_A_SIZE.fullmatch(size):
        raise InputError(
            f"--devices: {size.strip()[:40]!r} is not a size, such as 12GiB, nor a GPU that pipe knows: "
            + ", ".join(GPU_MODELS)
        )
    device = Device(name, parse_size(size, "--devices") if capped else None, node.strip())
    if device.cap_bytes == 0:
        raise InputError(f"--devices gives {name} no free memory. Give it a size above 0, or leave it out")
    return device
