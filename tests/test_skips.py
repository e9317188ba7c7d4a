"""CI fails a test that lacks its oracle, and still skips one that lacks its hardware."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLUGIN = "-p tests.support.skips"

TESTS = """
import pytest
from tests.support.skips import SLOW, skip_on_this_machine

@pytest.fixture(scope="session")
def oracle():
    pytest.skip("no oracle")

@pytest.fixture(scope="session")
def gpu():
    skip_on_this_machine("no GPU")

def test_oracle(oracle): pass
def test_oracle_again(oracle): pass
def test_gpu(gpu): pass
def test_gpu_again(gpu): pass

def test_import():
    pytest.importorskip("no_such_package")

@pytest.mark.skipif(True, reason="no browser")
def test_mark(): pass

@pytest.mark.parametrize("template", [])
def test_no_cases(template): pass

@pytest.mark.skipif(True, reason=SLOW + "set a variable")
def test_slow(): pass
"""


def run_pytest(folder, flags):
    """Gives the exit status, and the names of what failed."""
    (folder / "test_some.py").write_text(TESTS)
    (folder / "test_all.py").write_text("import pytest\npytest.importorskip('no_such_package')")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *flags.split()],
        cwd=folder,
        env={"PATH": os.defpath, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    return done.returncode, set(re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?test_(\w+)", done.stdout, re.M))


def test_only_excused_skips_stay_skips(tmp_path):
    assert run_pytest(tmp_path, PLUGIN) == (
        1,
        {"all", "oracle", "oracle_again", "import", "mark", "no_cases"},
    )


def test_plain_pytest_skips_them_all(tmp_path):
    assert run_pytest(tmp_path, "") == (0, set())


def test_ci_loads_the_plugin():
    commands = subprocess.check_output(
        [ROOT / ".ci/run"], env={"PATH": os.environ["PATH"], "MAKEFLAGS": "--dry-run"}
    )
    assert f"-m pytest {PLUGIN}" in commands.decode()
