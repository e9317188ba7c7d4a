"""This checks, as a stage loads, that the kernels it needs agree with the torch back end on its GPU.

A child process finds out: a fault in a kernel spoils the GPU for its whole process, torch included.
"""

import hashlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from pipe.backends import cuda
from pipe.backends.cuda import sizes
from pipe.backends.cuda.device.discovery import end_child, open_driver, with_watchdog
from pipe.backends.cuda.device.driver import DriverError, Identity
from pipe.backends.cuda.device.nvidia.compiler import compiler_version
from pipe.backends.cuda.jit import kernel_names
from pipe.backends.cuda.jit.cache import remembered
from pipe.backends.cuda.jit.sources import Variant
from pipe.backends.cuda.selfcheck.traits import traits
from pipe.formats.checkpoint import Tensor
from pipe.program.batch import Capacity
from pipe.program.ops import Experts, Value, parts
from pipe.program.program import Program

MOST_SECONDS = 600
_PACKAGE = Path(cuda.__file__).parent
_SHUT_OUT = 75  # the child's status if it cannot open the GPU
_NO_MEMORY = 76
_checked_ahead: dict[str, DriverError | None] = {}  # by key, until the stage that asked has loaded


class Trial(NamedTuple):
    """A trial is all that decides which kernels a stage runs, and on which GPU."""

    gpu: Identity
    program: Program
    capacity: Capacity
    variant: Variant
    streamed: tuple[Experts, ...]


def require_agreement(trial: Trial) -> None:
    """Raises a DriverError that says what went wrong, unless the kernels agree.

    Only a pass is remembered, so a repair shows at once.
    """
    if (key := _key(trial)) not in _checked_ahead:
        remembered("verdicts", key, lambda: examine_in_child(trial))
    elif error := _checked_ahead.pop(key):
        raise error


def check_ahead(trial: Trial) -> None:
    """Runs the check now, and keeps its outcome for the next `require_agreement`."""
    _checked_ahead.pop(key := _key(trial), None)
    try:
        require_agreement(trial)
    except DriverError as error:
        _checked_ahead[key] = error
    else:
        _checked_ahead[key] = None


def examine(trial: Trial) -> None:
    from pipe.backends.cuda.selfcheck.compare import disagreements  # imports torch

    with closing(with_watchdog(open_driver(trial.gpu.uuid))) as driver:
        found = disagreements(driver, trial.program, trial.capacity, trial.variant, streamed=trial.streamed)
    if found:
        raise DriverError(f"kernels disagree with the torch back end: {'; '.join(found)}")


def examine_in_child(trial: Trial) -> None:
    print(f"compiling and checking the kernels on {trial.gpu.name}; this is done once", file=sys.stderr)
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert child.stdin
    with os.fdopen(os.dup(child.stdin.fileno()), "wb"):  # the child leaves once this closes
        try:
            said = child.communicate(pickle.dumps(trial), MOST_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise DriverError(f"checking the kernels did not end within {MOST_SECONDS} s") from None
        finally:
            end_child(child)
    if child.returncode == _SHUT_OUT:  # the GPU admits one process, or has no room for another context
        examine(trial)
    elif child.returncode in (_NO_MEMORY, -signal.SIGKILL):  # which says nothing about the kernels
        cause = (
            said.strip().rpartition("\n")[2] if child.returncode == _NO_MEMORY else "its process was killed"
        )
        raise MemoryError(
            f"checking the kernels ran out of memory ({cause}). It needs the RAM to load torch, once"
        )
    elif child.returncode < 0:
        raise DriverError(f"checking the kernels crashed: {signal.strsignal(-child.returncode)}")
    elif child.returncode:
        raise DriverError(said.strip() or f"checking the kernels ended with status {child.returncode}")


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
    return ascii((trial.gpu, compiler_version(), _code_digest(), trial.variant, kernels, sorted(shapes)))


def _code_digest() -> str:
    """Returns a digest of the kernels, and of the Python that launches them."""
    paths = sorted(path for kind in ("py", "cu", "cuh") for path in _PACKAGE.rglob(f"*.{kind}"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _be_the_child() -> None:
    trial = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    try:
        open_driver(trial.gpu.uuid).close()
    except (DriverError, MemoryError):
        sys.exit(_SHUT_OUT)
    try:
        examine(trial)
    except MemoryError as error:
        print(str(error) or "no RAM is left")
        sys.exit(_NO_MEMORY)
    except DriverError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _be_the_child()
