"""What one API key can learn of another's text, on a pipeline with random weights."""

import json
from contextlib import closing

import pytest
from openai.types import Completion

from launch.frontend.options import GenerationOptions
from launch.frontend.processor import Processor
from launch.frontend.startup import run_plan
from launch.server.auth import Access
from launch.server.service import Service
from pipe.formats.gguf.reader import open_gguf
from pipe.settings import Settings
from tests.support.models.random_weights import random_moe
from tests.support.models.tiny import write_tiny
from tests.support.serving import openai_client, served


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    settings = Settings(devices="cpu", runtime="local", threads=1, context=1024, expert_cache=400 << 10)
    folder = tmp_path_factory.mktemp("isolation")
    metadata = open_gguf(write_tiny(folder)).metadata
    vocabulary = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    random_moe(folder / "moe.gguf", vocab=len(metadata["tokenizer.ggml.tokens"]), other_keys=vocabulary)
    model = Processor(folder / "moe.gguf", settings)
    with closing(model), run_plan(model.plan, model.checkpoint) as coordinator:
        service = Service(model, "tiny", GenerationOptions(max_tokens=1))
        service.coordinator = coordinator
        yield service


def test_each_key_and_each_salt_has_its_own_prefix_cache(service):
    def cached(key, **body):
        with openai_client(send, key) as client:
            usage = client.post(
                "/completions", body={"prompt": list(range(99)), **body}, cast_to=Completion
            ).usage
        return usage.prompt_tokens_details.cached_tokens

    with served(service, Access(keys=["a", "b"])) as send:
        assert [cached("a"), cached("a"), cached("b"), cached("b")] == [0, 98, 0, 98]
        assert [cached(key, cache_salt=salt) for key, salt in ("ax", "ax", "ay", "bx")] == [0, 98, 0, 0]


@pytest.mark.parametrize(("keys", "shown"), [(["a"], True), (["a", "b"], False)])
def test_the_experts_that_tokens_took_show_only_where_there_is_one_key(service, keys, shown):
    with served(service, Access(keys=keys)) as send:
        experts = json.load(send("GET", "/status", headers={"X-Api-Key": "a"}).getresponse())["experts"]
    assert bool(experts["uses"]) == bool(experts["resident"]) == shown
