"""This writes `pipe selftest`'s report on the CUDA kernels and the GPUs. It is safe to paste in public."""

import platform
from dataclasses import asdict
from importlib import metadata
from typing import Any, NamedTuple

from launch.output.terminal import printable, table
from pipe.backends.cuda.device.autotune import describe_variant
from pipe.backends.cuda.device.discovery import Gpu, machine
from pipe.backends.cuda.device.nvidia.builds import build_all
from pipe.backends.cuda.device.nvidia.compiler import compiler_version
from pipe.backends.cuda.selfcheck.selftest import check_gpu
from pipe.units import format_size


class Section(NamedTuple):
    """A section is one part of the report, with its number of failed checks."""

    text: str
    data: dict[str, Any]  # the same, for --json
    failures: int


def software() -> Section:
    versions = {name: _version(name) for name in ("pipe-llm", "torch", "cuda-bindings")} | {
        "NVRTC": "{}.{}".format(*compiler_version()),
        "Python": platform.python_version(),
        "system": f"Linux {platform.release()} {platform.machine()}",
    }
    return Section(table(list(versions.items())), versions, 0)


def builds(architectures: list[int]) -> list[Section]:
    sections = []
    for build in build_all(architectures):
        target, variant = f"sm_{build.architecture}", describe_variant(build.variant)
        registers = max((usage.registers for usage in build.usages.values()), default=0)
        spilling = sum(usage.spilled_bytes > 0 for usage in build.usages.values())
        summary = f"{len(build.usages)} kernels, at most {registers} registers, {spilling} with spills"
        lines = [
            f"{target} ({variant}): {summary}: {_result(not build.failures)}",
            *dict.fromkeys(build.failures),
        ]
        kernels = {name: usage._asdict() for name, usage in build.usages.items()}
        data = {"architecture": target, "variant": variant, "kernels": kernels, "failures": build.failures}
        sections.append(Section(printable("\n".join(lines), keep="\n"), data, len(build.failures)))
    return sections


def gpu_section(gpu: Gpu) -> Section:
    driver_version = next(each.driver_version for each in machine().identities() if each.uuid == gpu.uuid)
    cuda = f"{driver_version // 1000}.{driver_version % 1000 // 10}"
    facts = [
        (f"cuda:{gpu.index}", "{}, sm_{}{}, driver for CUDA {}".format(gpu.name, *gpu.capability, cuda)),
        ("memory", f"{format_size(gpu.free_bytes)} of {format_size(gpu.total_bytes)} free"),
        ("context", format_size(gpu.context_bytes)),
        ("reads", f"{gpu.memory_bytes_per_second / 1e9:,.0f} GB/s"),
        ("uploads", f"{gpu.pcie_bytes_per_second / 1e9:,.1f} GB/s"),
        ("staged uploads", f"{gpu.staged_bytes_per_second / 1e9:,.1f} GB/s"),
        *([] if gpu.pin_bytes is None else [("pins", f"{format_size(gpu.pin_bytes)}: {gpu.pin_reason}")]),
        ("multiplies", f"{gpu.matmul_flops / 1e12:,.1f} TFLOP/s"),
    ]
    checks = check_gpu(gpu)
    rows = [(_result(check.passed), check.name, check.detail) for check in checks]
    data = asdict(gpu) | {"driver_cuda": cuda, "checks": [check._asdict() for check in checks]}
    del data["uuid"]
    return Section(f"{table(facts)}\n\n{table(rows)}", data, sum(not check.passed for check in checks))


def _result(passed: bool) -> str:
    return "ok" if passed else "FAILED"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
