"""This checks, as a stage loads, that the kernels it needs agree with the torch back end on its GPU.

Those on tensor cores must also be as fast on a prompt as the plain ones, which otherwise take their place.

A child process finds out: a fault in a kernel spoils the GPU for its whole process, torch included.
"""

import hashlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from pipe.backends import cuda
from pipe.backends.cuda import sizes
from pipe.backends.cuda.device.discovery import end_child, machine, open_driver, with_watchdog
from pipe.backends.cuda.device.driver import Driver, DriverError, Identity
from pipe.backends.cuda.device.measure import cublas_obstacle
from pipe.backends.cuda.device.nvidia.compiler import compiler_version
from pipe.backends.cuda.device.nvidia.libraries import torch_build
from pipe.backends.cuda.device.pinning import Warn
from pipe.backends.cuda.jit import kernel_names
from pipe.backends.cuda.jit.cache import remembered
from pipe.backends.cuda.jit.variants import Variant
from pipe.backends.cuda.selfcheck.cublas_choice import Timings, cublas_rows, dense_steps
from pipe.backends.cuda.selfcheck.traits import traits
from pipe.backends.watchdog import run_unless_hung
from pipe.errors import PipelineError
from pipe.formats.checkpoint import Tensor
from pipe.program.batch import Capacity
from pipe.program.ops import Experts, Value, parts
from pipe.program.program import Program

MOST_SECONDS = 600
PLAIN_FALLBACK = "its tensor cores are not used, so prompts run on the plain CUDA kernels, which is slower"
_PACKAGE = Path(cuda.__file__).parent
_CANNOT_OPEN_GPU = 75  # the child's exit status, as is the next
_NO_MEMORY = 76
# A pass has cuBLAS's timings, or None if something could not be timed. That is not remembered.
_Pass = Timings | None
_checked_ahead: dict[str, DriverError | _Pass] = {}  # by key, until the stage that asked has loaded


class Trial(NamedTuple):
    """A trial is all that decides which kernels a stage runs, and on which GPU."""

    gpu: Identity
    program: Program
    capacity: Capacity
    variant: Variant
    streamed: tuple[Experts, ...]


def choose_variant(trial: Trial, warn: Warn) -> Variant:
    """Returns the fastest variant that passes, or raises a DriverError if even the plain kernels fail."""
    try:
        timings = require_agreement(trial)
    except DriverError as error:
        if not trial.variant.tensor_cores:
            raise
        require_agreement(plain := _without_tensor_cores(trial))
        warn(f"{PLAIN_FALLBACK}: {error}. Please report this, with the output of `pipe selftest`")
        return plain.variant
    rows = cublas_rows(timings, trial.program, trial.capacity.micro_batch_tokens) if timings else 0
    return trial.variant._replace(cublas_rows=rows)


def require_agreement(trial: Trial) -> _Pass:
    """Raises a DriverError that says what went wrong, unless the kernels pass.

    Only a pass is remembered, so a repair shows at once.
    """
    if (key := _key(trial)) not in _checked_ahead:
        return remembered("verdicts", key, lambda: examine_in_child(trial), lambda found: found is not None)
    if isinstance(outcome := _checked_ahead.pop(key), DriverError):
        raise outcome
    return outcome


def check_ahead(trial: Trial) -> None:
    """Runs the checks now, and keeps their outcomes for the next `choose_variant`."""
    _checked_ahead.pop(key := _key(trial), None)
    try:
        _checked_ahead[key] = require_agreement(trial)
    except DriverError as error:
        _checked_ahead[key] = error
        if trial.variant.tensor_cores:
            check_ahead(_without_tensor_cores(trial))


def examine(trial: Trial, on_pass: Callable[[], None] = lambda: None) -> _Pass:
    """Does what `require_agreement` says, in this process. `on_pass` is called before cuBLAS is tried."""
    from pipe.backends.cuda.selfcheck import speed  # imports torch

    with closing(with_watchdog(open_driver(trial.gpu.uuid))) as driver:
        _compare(driver, trial)
        if not trial.variant.tensor_cores or machine().simulation():  # whose timings mean nothing
            return {}
        work = [(op, trial.capacity) for op in sizes.all_ops(trial.program, trial.streamed)]
        try:
            for timing in speed.beside_plain(driver, work, trial.variant):
                if not timing.passed:
                    raise DriverError(f"{timing.name} {timing}")
            on_pass()
            return _examine_cublas(driver, trial)
        except MemoryError:
            print(f"{trial.gpu.name} has too little free VRAM to time all kernels", file=sys.stderr)
    return None


def examine_in_child(trial: Trial) -> _Pass:
    print(f"compiling and checking the kernels on {trial.gpu.name}; a pass is remembered", file=sys.stderr)
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert child.stdin
    with os.fdopen(os.dup(child.stdin.fileno()), "wb"):  # the child leaves once this closes
        try:
            printed, is_late = child.communicate(pickle.dumps(trial), MOST_SECONDS)[0], False
        except subprocess.TimeoutExpired as timeout:
            printed, is_late = timeout.output or b"", True
        finally:
            end_child(child)
    report = {name: value for line in printed.splitlines() for name, value in json.loads(line).items()}
    if "passed" in report or child.returncode == 0:  # whatever cuBLAS then did to the child
        return report.get("passed", {})
    if is_late:
        raise DriverError(f"checking the kernels did not end within {MOST_SECONDS} s")
    if child.returncode == _CANNOT_OPEN_GPU:  # it admits one process, or has no room for another context
        return examine(trial)
    if child.returncode in (_NO_MEMORY, -signal.SIGKILL):  # which says nothing about the kernels
        cause = report.get("error", "its process was killed")
        raise MemoryError(
            f"checking the kernels ran out of memory ({cause}). "
            "It needs the RAM to compile them and to load torch, once"
        )
    if child.returncode < 0:
        raise DriverError(f"checking the kernels crashed: {signal.strsignal(-child.returncode)}")
    raise DriverError(report.get("error", f"checking the kernels ended with status {child.returncode}"))


def _without_tensor_cores(trial: Trial) -> Trial:
    return trial._replace(variant=trial.variant._replace(tensor_cores=False))


def _compare(driver: Driver, trial: Trial) -> None:
    from pipe.backends.cuda.selfcheck.compare import disagreements

    if found := disagreements(driver, trial.program, trial.capacity, trial.variant, streamed=trial.streamed):
        raise DriverError(f"kernels disagree with the torch back end: {'; '.join(found)}")


def _examine_cublas(driver: Driver, trial: Trial) -> Timings:
    from pipe.backends.cuda.selfcheck import compare, speed

    try:
        if not cublas_obstacle(driver):
            _compare(driver, trial._replace(variant=compare.always_cublas(trial.variant)))
            return speed.beside_cublas(driver, trial.program, trial.variant)
    except DriverError as error:  # a stage can do without it
        print(f"cuBLAS is not used on {trial.gpu.name}: {error}", file=sys.stderr)
    return {}


def _key(trial: Trial) -> str:
    ops = sizes.all_ops(trial.program, trial.streamed)
    shapes = {
        (
            type(op).__name__,
            tuple(traits(op)),
            tuple(value.width for value in parts(op, Value)),
            tuple((tensor.type.name, tensor.shape) for tensor in parts(op, Tensor)),
        )
        for op in ops
    }
    kernels = kernel_names.sources(ops, trial.capacity, trial.variant)
    work = kernels, sorted(shapes), sorted(dict(dense_steps(trial.program))), trial.capacity.rollback_rows > 0
    return ascii((trial.gpu, compiler_version(), torch_build(), _code_digest(), trial.variant, work))


def _code_digest() -> str:
    """Returns a digest of the kernels, and of the Python that launches them."""
    paths = sorted(path for kind in ("py", "cu", "cuh") for path in _PACKAGE.rglob(f"*.{kind}"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _be_the_child(report: Callable[..., None]) -> None:
    trial = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    try:
        open_driver(trial.gpu.uuid).close()
    except (DriverError, MemoryError):
        sys.exit(_CANNOT_OPEN_GPU)
    try:
        report(passed=run_unless_hung("the check", lambda: examine(trial, lambda: report(passed={}))))
    except PipelineError as error:
        report(error=str(error))
        os._exit(1)  # an orderly exit would wait for a GPU that hangs
    except MemoryError as error:
        report(error=str(error) or "no RAM is left")
        sys.exit(_NO_MEMORY)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as reports:
        os.dup2(2, 1)  # whatever a library prints is no report
        _be_the_child(lambda **found: print(json.dumps(found), file=reports, flush=True))
