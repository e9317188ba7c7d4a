"""A remembered pass must not outlive the code that passed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipe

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
