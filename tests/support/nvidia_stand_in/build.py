from pathlib import Path

from pipe.backends.cuda.device.discovery import MACHINE_OVERRIDE
from tests.support.emulator.build import cached_library, run_compiler
from tests.support.emulator.machine import emulated_gpus

MACHINE = "tests.support.nvidia_stand_in.machine"
EXPORTS = Path(__file__).with_name("exports.cpp")


def stand_in_library():
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    return cached_library(
        "libcuda", (EXPORTS.read_text(), flags), lambda path: run_compiler(*flags, EXPORTS, "-o", path)
    )


def stand_in_gpus(*sizes):
    """Like `emulated_gpus`, but the processes reach them through the real driver's code."""
    return emulated_gpus(*sizes) | {MACHINE_OVERRIDE: MACHINE}
