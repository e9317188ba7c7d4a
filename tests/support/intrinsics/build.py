"""Builds the kernels on emulated intrinsics, for the instruction sets that a checkout has no module of."""

import fcntl
import importlib.util
import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import nanobind

from pipe.native.loader import instruction_sets

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "build" / "emulated"
EMULATED = [name for name in ("avx512", "avx512_vnni") if name not in instruction_sets()]


def _cmake(*arguments):
    tools = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    done = subprocess.run(["cmake", *map(str, arguments)], env=tools, capture_output=True, text=True)
    assert not done.returncode, done.stdout[-4000:] + done.stderr[-4000:]


@cache
def emulated_kernels(name):
    """The module, which is first built if the sources have changed."""
    module_name = f"_kernels_emulated_{name}"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "EMULATED_INTRINSICS": Path(__file__).parent,
            "Python_EXECUTABLE": sys.executable,
            "nanobind_DIR": nanobind.cmake_dir(),
        }
        _cmake(
            "-G", "Ninja", "-S", ROOT, "-B", FOLDER, *(f"-D{key}={value}" for key, value in settings.items())
        )
        _cmake("--build", FOLDER, "--parallel", len(os.sched_getaffinity(0)), "--target", module_name)
    path = FOLDER / (module_name + sysconfig.get_config_var("EXT_SUFFIX"))
    spec = importlib.util.spec_from_file_location(module_name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
