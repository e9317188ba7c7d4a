import os
import tempfile

import pytest

from pipe.planning.planner import make_plan
from pipe.settings import Settings
from tests.support.models.random_weights import random_mixed_moe
from tests.support.process_tree import Tree


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return random_mixed_moe(tmp_path_factory.mktemp("moe") / "moe.gguf", vocab=128)


@pytest.fixture
def plan_for(moe):
    def plan(stages):
        devices = ",".join(["cpu"] * stages)
        return make_plan(moe, Settings(devices=devices, threads=1, context=256, micro_batch=16))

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
