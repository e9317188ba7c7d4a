"""Reading --devices, and checking that the devices are there."""

import re
from dataclasses import dataclass

from pipe.errors import InputError
from pipe.planning.sizes import parse_size

MAX_STAGES = 64
_NAME = re.compile(r"cpu|cuda(?::?(\d{1,3}))?", re.ASCII)
_USE_CPU = "--devices cpu or --devices cpu,cpu runs on the processor"


@dataclass(frozen=True)
class Device:
    name: str  # "cpu" or "cuda:N"
    cap_bytes: int | None = None


def parse_devices(text: str) -> list[Device]:
    if text.strip().lower() == "auto":
        return [Device("cpu")]
    entries = text.strip().removesuffix(",").split(",")
    if len(entries) > MAX_STAGES:
        raise InputError(f"--devices names {len(entries)} stages; the limit is {MAX_STAGES}")
    return [_parse_device(entry) for entry in entries]


def _parse_device(entry: str) -> Device:
    name, capped, size = entry.partition("=")
    match = _NAME.fullmatch(name.strip().lower())
    if not match:
        raise InputError(
            f"--devices: {entry.strip()!r} is not a device. "
            "Write cpu or cuda:N for each stage, with commas between, as in cpu,cpu"
        )
    name = "cpu" if match[0] == "cpu" else f"cuda:{int(match[1] or 0)}"
    return Device(name, parse_size(size, "--devices") if capped else None)


def free_gpu_bytes(name: str) -> int:
    import torch

    if torch.version.cuda is None:
        raise InputError(
            f"{name} is not there: the installed torch {torch.__version__} is built without CUDA. "
            f"Install a CUDA build of torch; or {_USE_CPU}"
        )
    count = torch.cuda.device_count()
    if int(name.removeprefix("cuda:")) >= count:
        raise InputError(f"{name} is not there: {count} CUDA device(s) are visible. {_USE_CPU}")
    return torch.cuda.mem_get_info(name)[0]
