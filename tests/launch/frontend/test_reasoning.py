"""Answers in channels, in the terminal and in Python. A mock engine says what a model would."""

from contextlib import closing

import pytest

from launch.api import Answer
from launch.cli.console import show
from launch.frontend.generation import BlockingGeneration
from launch.frontend.options import GenerationOptions
from launch.frontend.processor import Processor
from pipe.settings import Settings
from tests.support.serving import MockEngine

TEMPLATE = "{# <|channel|>analysis #}{{ messages[0].content }}<|start|>assistant"
WRITTEN = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes {}."


@pytest.fixture(scope="module")
def model(smol):
    with closing(Processor(smol, Settings(context=256, parallel=1), jinja=TEMPLATE)) as model:
        yield model


@pytest.fixture
def answered(model):
    engine, prepared = MockEngine(), (model.chat([{"role": "user", "content": "?"}], GenerationOptions()))
    generation = BlockingGeneration(engine, prepared)
    engine.next_job().answer([*model.tokenizer.encode(WRITTEN), model.tokenizer.eos], "stop")
    return generation


def test_only_the_answer_goes_to_standard_output(answered, capsys):
    show(answered)
    assert capsys.readouterr() == ("Yes {}.\n", "Hm.\n\n")


def test_an_answer_keeps_its_reasoning_apart(answered):
    answer = Answer(answered)
    assert (answer.reasoning, answer.text, "".join(answer)) == ("Hm.", "Yes {}.", "Yes {}.")


def test_suppressed_tokens_are_banned_unless_a_request_names_them(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "suppressed", [5, 6])
    assert model.completion("a", GenerationOptions(logit_bias={6: 1})).request.logit_bias == {
        5: float("-inf"),
        6: 1,
    }
