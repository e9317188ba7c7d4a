"""This compiles kernels with NVRTC, which needs neither a GPU nor a toolkit."""

import re
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from cuda.bindings import driver, nvrtc
from msgspec import msgpack

from pipe.backends.cuda.device.driver import DriverError, Source
from pipe.backends.cuda.device.nvidia.libraries import load_library
from pipe.backends.cuda.jit.cache import remembered_bytes
from pipe.backends.cuda.jit.sources import source_files
from pipe.errors import InputError

BINDINGS_MAJOR = driver.CUDA_VERSION // 1000
_MOST_LOG_CHARACTERS = 4000


class Usage(NamedTuple):
    """This is what each thread of a kernel takes, by the assembler's report."""

    registers: int
    spilled_bytes: int
    stack_bytes: int  # spills, and arrays that could not stay in registers


class Compiled(NamedTuple):
    """This is the machine code of one source."""

    cubin: bytes
    symbols: dict[str, str]  # by kernel, as are the usages
    usages: dict[str, Usage]


@cache
def compiler_version() -> tuple[int, int]:
    # Older bindings look only where the system does, unless these are already loaded.
    for name in (f"libnvrtc-builtins.so.{BINDINGS_MAJOR}.*", f"libnvrtc.so.{BINDINGS_MAJOR}"):
        with suppress(OSError):
            load_library(name)
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:
        wheel = "nvidia-cuda-nvrtc-cu12" if BINDINGS_MAJOR == 12 else f"nvidia-cuda-nvrtc=={BINDINGS_MAJOR}.*"
        raise InputError(
            f"NVRTC, which compiles the kernels, is not installed. Run: pip install '{wheel}'"
        ) from None
    return major, minor


def architectures() -> list[int]:
    """Returns the architectures that NVRTC can compile for: 75 is sm_75."""
    compiler_version()
    return list(_checked(nvrtc.nvrtcGetSupportedArchs()))


def architecture_for(capability: tuple[int, int]) -> int:
    """Returns the newest architecture that a GPU runs, which may be an earlier one of its generation."""
    major, minor = capability
    usable = [each for each in architectures() if 10 * major <= each <= 10 * major + minor]
    if not usable:
        raise DriverError("NVRTC {}.{} cannot compile for sm_{}{}".format(*compiler_version(), *capability))
    return max(usable)


def compile_source(source: Source, architecture: int) -> Compiled:
    files = source_files(source.file, source.codebooks)
    options = [
        f"--gpu-architecture=sm_{architecture}",
        "--std=c++17",
        f"--fmad={str(source.fused_multiply_add).lower()}",
        "--ptxas-options=--verbose",
        *(f"--define-macro={name}={value}" for name, value in source.defines),
    ]
    if compiler_version() >= (12, 9):
        options.append("--no-cache")  # NVRTC's own, which would skip the assembler and its report
    key = files, source.kernels, options, compiler_version()
    stored = remembered_bytes(
        "kernels", key, lambda: msgpack.encode(_compile(files, source.kernels, options))
    )
    cubin, symbols, log = msgpack.decode(stored)
    return Compiled(cubin, symbols, _usages(log, symbols))


def _compile(
    files: dict[str, str], kernels: tuple[str, ...], options: list[str]
) -> tuple[bytes, dict[str, str], str]:
    name, *header_names = (each.encode() for each in files)
    text, *headers = (each.encode() for each in files.values())
    program = _checked(nvrtc.nvrtcCreateProgram(text, name, len(headers), headers, header_names))
    try:
        for kernel in kernels:
            _checked(nvrtc.nvrtcAddNameExpression(program, kernel.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            reason = log.strip("\0\n")[:_MOST_LOG_CHARACTERS] or status.name
            raise DriverError(f"{name.decode()} does not compile:\n{reason}")
        symbols = {
            each: _checked(nvrtc.nvrtcGetLoweredName(program, each.encode())).decode() for each in kernels
        }
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), symbols, log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    content = bytearray(_checked(get_size(program)))
    _checked(get(program, content))
    return bytes(content)


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DriverError(f"NVRTC failed: {reply[0].name}")
    return reply[-1]


def _usages(log: str, symbols: dict[str, str]) -> dict[str, Usage]:
    """Returns the usage of each kernel that the assembler's report covers."""
    report = (
        r"Function properties for (\S+)\n"
        r".*?(\d+) bytes stack frame, (\d+) bytes spill stores.*\n"
        r".*Used (\d+) registers"
    )
    found = {
        symbol: Usage(int(registers), int(spilled), int(stack))
        for symbol, stack, spilled, registers in re.findall(report, log)
    }
    return {kernel: found[symbol] for kernel, symbol in symbols.items() if symbol in found}
