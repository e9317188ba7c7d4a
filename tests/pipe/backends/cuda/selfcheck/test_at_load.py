"""A remembered pass must be one that happened, and must not outlive the code that passed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipe
from pipe.backends.cuda.device.discovery import end_child
from pipe.backends.cuda.device.driver import DriverError, Identity
from pipe.backends.cuda.jit.variants import STANDARD
from pipe.backends.cuda.selfcheck import at_load

# Only pipe.backends is taken from the copy, so the rest of pipe comes from wherever it is installed.
DIGEST = """
import sys, pipe.backends
pipe.backends.__path__[:] = [sys.argv[1]]
sys.meta_path[:] = [each for each in sys.meta_path if "ScikitBuild" not in type(each).__name__]
from pipe.backends.cuda.selfcheck import at_load
print(at_load._code_digest())
"""


@pytest.mark.parametrize("name", ["kernels/gemv.cu", "kernels/quants.cuh", "launches/gemv.py"])
def test_a_changed_kernel_or_launch_changes_the_digest(tmp_path, name):
    def digest():
        return subprocess.check_output([sys.executable, "-c", DIGEST, copy])

    copy = shutil.copytree(Path(pipe.__file__).parent / "backends", tmp_path / "backends")
    before, changed = digest(), copy / "cuda" / name
    changed.write_bytes(changed.read_bytes() + b"\n")
    assert digest() != before


def test_a_check_that_hangs_and_outlasts_the_kill_is_no_pass(monkeypatch):
    stuck = []
    monkeypatch.setattr(at_load, "MOST_SECONDS", 0.01)
    monkeypatch.setattr(at_load, "end_child", stuck.append)  # so the child has no exit status
    trial = at_load.Trial(Identity("GPU", "", (8, 6), 1, 1 << 30, 13000), None, None, STANDARD, ())
    try:
        with pytest.raises(DriverError, match="did not end within"):
            at_load.examine_in_child(trial)
    finally:
        for child in stuck:
            end_child(child)
            child.stdout.close()
