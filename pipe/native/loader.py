"""The kernels are built once per instruction set. This picks the build to run."""

import importlib
import os
from types import ModuleType

from pipe.errors import InputError

OVERRIDE = "PIPE_CPU_ISA"


def instruction_sets() -> list[str]:
    """Those that this CPU can run, slowest first."""
    return _build("portable").instruction_sets()


def instruction_set() -> str:
    available = instruction_sets()
    chosen = os.environ.get(OVERRIDE, "").strip().lower() or available[-1]
    if chosen not in available:
        raise InputError(f"{OVERRIDE} is {chosen!r}, but this CPU can run only {', '.join(available)}")
    return chosen


def load_kernels() -> ModuleType:
    return _build(instruction_set())


def _build(name: str) -> ModuleType:
    return importlib.import_module(f"pipe.native._kernels_{name}")
