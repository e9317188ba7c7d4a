"""Compiles the runtime, and kernel sources against it, into libraries that are cached by content."""

import fcntl
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from pipe.backends.cuda.device.driver import DriverError
from pipe.backends.cuda.jit.sources import source_files

HERE = Path(__file__).parent

COMMON = [
    "-fPIC",
    "-fno-plt",
    "-fno-exceptions",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-ffp-contract=off",
    "-fwrapv",
    "-fcf-protection=none",  # a shadow stack would not follow the fibers
    "-fno-stack-protector",
]
# Kernels find the loaded runtime by its soname, so their builds outlast a change to its .cpp files.
RUNTIME = [
    *COMMON,
    "-std=c++20",
    "-O3",
    "-fno-semantic-interposition",
    "-fno-omit-frame-pointer",
    "-Wl,-soname,pipe-emulator.so",
]
KERNELS = [
    *COMMON,
    "-std=c++17",
    "-O1",
    "-w",
    "-nostdinc",
    "-fsigned-char",
    "-fvisibility=hidden",
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero",
    "-fno-sanitize-recover=alignment,bounds,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
]
# The optimizer splits accesses, and not as NVIDIA's does. Some versions of addr2line misread DWARF 5.
COUNTED = ["-O0", "-gdwarf-4", "-g1"]
KERNEL_HEAD = re.compile(r"__global__\s+void\s+(?:__launch_bounds__(\([^{;]*?\))\s+)?\w+\([^{;]*\{")


def with_thread_limits(text):
    """The host compiler has no place for launch bounds, so each kernel starts by checking its own."""
    return KERNEL_HEAD.sub(lambda head: f"{head[0]} emulator::limit_threads{head[1] or '()'};", text)


def replacing(file, old, new):
    """An `edit` that puts a mistake into one place of a file."""

    def edit(name, text):
        assert name != file or text.count(old) == 1, f"{file} has {old!r} {text.count(old)} times"
        return text.replace(old, new) if name == file else text

    return edit


def run_compiler(*arguments, text=None):
    done = subprocess.run(["g++", *map(str, arguments)], input=text, capture_output=True, text=True)
    if done.returncode:
        raise DriverError(f"the kernels do not compile for the emulator:\n{done.stderr[:4000]}")


def cache_folder():
    """Not PIPE_CACHE, which tests point at empty folders."""
    folder = Path(tempfile.gettempdir()) / f"pipe-emulator-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def cached_library(name, contents, make):
    """`make(path)` runs only if no process has made a library of these contents."""
    path = cache_folder() / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:20]}.so"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                make(Path(scratch) / path.name)
                (Path(scratch) / path.name).replace(path)
    return path


@cache
def runtime_library():
    sources = sorted(HERE.glob("*.cpp"))
    contents = [path.read_text() for path in [*sources, *sorted(HERE.glob("*.h"))]]
    return cached_library(
        "runtime", (contents, RUNTIME), lambda path: run_compiler(*RUNTIME, "-shared", *sources, "-o", path)
    )


def kernel_library(source, edit=None, is_counted=False):
    files = source_files(source.file, source.codebooks) | source_files("platform.cuh")
    if edit:
        files = {name: edit(name, text) for name, text in files.items()}
    files = {name: with_thread_limits(text) for name, text in files.items()}
    entries = "".join(f"*entries++ = emulator::entry({name});\n" for name in source.kernels)
    before = ["runtime.h", "builtins.h", *(["mma.h"] if "mma.cuh" in files else [])]
    unit = "".join(f'#include "{name}"\n' for name in (*before, next(iter(files)), "entries.h"))
    unit += f"EXPORTED void list_entries(emulator::Entry* entries) {{\n{entries}}}\n"
    flags = [
        *KERNELS,
        *(COUNTED if is_counted else []),
        *(f"-D{name}={value}" for name, value in source.defines),
    ]
    runtime = runtime_library()

    def make(path):
        for name, text in files.items():
            (path.parent / name).write_text(text)
        compiled = path.with_suffix(".o")
        include = ["-I", path.parent, "-I", HERE, f"-ffile-prefix-map={path.parent}/="]
        run_compiler(*flags, *include, "-c", "-x", "c++", "-", "-o", compiled, text=unit)
        run_compiler("-shared", "-Wl,--no-undefined", compiled, runtime, "-o", path)

    headers = [(HERE / name).read_text() for name in (*before, "entries.h")]
    return cached_library(Path(source.file).stem, (files, unit, flags, headers), make)
