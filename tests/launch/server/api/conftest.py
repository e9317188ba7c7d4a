from contextlib import closing

import pytest

from launch.frontend.processor import Processor
from pipe.settings import Settings
from tests.support.agent_server import agent_server


@pytest.fixture(scope="session")
def model(smol, llama_cpp_source):
    template = (llama_cpp_source / "models" / "templates" / "Qwen3.5-4B.jinja").read_text()
    with closing(Processor(smol, Settings(context=2048), jinja=template)) as model:
        yield model


@pytest.fixture
def server(model):
    with agent_server(model) as server:
        yield server
