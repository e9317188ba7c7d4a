import os
import tempfile

import pytest

from pipe.formats.locate import open_model
from pipe.planning.planner import make_plan
from pipe.planning.settings import Settings
from tests.e2e.process_tree import Tree


@pytest.fixture(scope="session")
def smol():
    return open_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def plan_for(smol):
    def plan(stages, checkpoint=smol):
        devices = ",".join(["cpu"] * stages)
        return make_plan(checkpoint, Settings(devices=devices, threads=1, context=256, micro_batch=16))

    return plan


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """A $TMPDIR with an awkward name, and too long for a socket's path."""
    directory = tmp_path / ("it's long " * 12).strip()
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return directory


@pytest.fixture
def tree(temporary):
    """This process's Ray processes. After the test, they and their files must be gone."""
    tree = Tree(os.getpid(), ignore_present=True)
    yield tree
    left = tree.living()
    tree.kill()
    assert not left
    assert not list(temporary.iterdir())


@pytest.fixture
def in_every_python(tmp_path, monkeypatch):
    """Runs some source at the start of each Python process of an instance."""

    def install(source):
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "sitecustomize.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install
