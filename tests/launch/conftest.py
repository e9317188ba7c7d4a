import signal
from typing import NamedTuple

import pytest

from launch.cli.main import main
from pipe.formats.locate import open_model


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def smol():
    return open_model("HuggingFaceTB/SmolLM2-135M-Instruct").path


@pytest.fixture
def pipe(capsys, monkeypatch):
    """Runs the command in this process, which keeps its handlers of signals."""
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)

    def run(*arguments):
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run
