"""Infill, lm-eval's tokenizer, the routes that pipe lacks, progress and the log, over a mock model."""

import logging
import re
from pathlib import Path

import pytest

from launch.frontend.infill import LineLimits
from launch.server import app, request_log
from pipe.protocol.request import PromptProgress
from tests.support.agent_server import events_in
from tests.support.process_tree import wait_for
from tests.support.serving import MockEngine

MESSAGES = [{"role": "user", "content": "secret words"}]
GAP = {"input_prefix": "def f(<|im_end|>", "input_suffix": "return x"}


@pytest.fixture
def fills(server, monkeypatch):
    """SmolLM2 has no such markers, so some of its other control tokens stand in."""
    marks = {"fim_rep": 3, "fim_sep": 4, "fim_pre": 5, "fim_suf": 6, "fim_mid": 7}
    monkeypatch.setattr(server.service.model.tokenizer, "infill", marks)
    return [server.service.spell([token]) for token in marks.values()]


def test_infill_and_suffix_put_the_markers_around_plain_text(server, fills):
    repository, file, before, after, middle = fills
    gap = f"{before}def f(<|im_end|>{after}return x{middle}"
    extra = [{"filename": "a.py", "text": "A"}]
    assert server.ask("/infill", GAP | {"input_extra": extra, "prompt": "x"}, "):")["content"] == "):"
    assert server.prompt == f"{repository}project\n{file}a.py\nA{file}file\n{gap}x"
    server.ask("/v1/completions", {"prompt": GAP["input_prefix"], "suffix": GAP["input_suffix"]})
    assert server.prompt == gap and server.service.model.tokenizer.eos not in server.script.request.prompt


def test_an_editor_may_end_the_answer_with_its_block(server, fills):
    editor = {
        "n_indent": 2,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 60_000,
        "samplers": ["top_k", "infill"],
    }
    assert server.ask("/infill", GAP | editor, "a\n  b\n\n   c\n d\n  e")["content"] == "a\n  b\n\n   c\n"


def test_a_late_answer_ends_with_its_line():
    limits = LineLimits(0, 1e-9)
    assert [limits.push(text)[0].text for text in ("a", "b\nc")] == ["a", "b\n"] and limits.finished


def test_a_vocabulary_without_markers_cannot_fill(server):
    assert "has no fim_pre token" in server.ask("/infill", GAP, status=400)["error"]["message"]


def test_lm_eval_finds_a_tokenizer(server):
    assert server.ask("/tokenizer_info", method="GET")["eos_token"] == "<|im_end|>"
    tokens = server.ask("/tokenize", {"prompt": "a test", "add_special_tokens": False})
    assert server.ask("/detokenize", tokens)["prompt"] == "a test"


def test_each_lacking_route_says_why_and_is_in_the_manual(server):
    manual = (Path(__file__).parents[4] / "docs" / "guide" / "server.md").read_text()
    for paths, why in app._LACKING.items():
        for path in paths.split():
            assert server.ask(path, {}, status=501)["error"]["message"] == why
            assert server.ask(f"{path}/0", method="GET", status=501) and f"`{path}`" in manual


@pytest.mark.parametrize(
    "path", ["/completion", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
)
@pytest.mark.parametrize("is_wanted", [True, False])
def test_a_stream_tells_of_the_prompts_progress_if_asked(server, path, is_wanted, caplog, monkeypatch):
    monkeypatch.setattr(request_log, "PROGRESS_SECONDS", 0)
    caplog.set_level(logging.INFO, "pipe")
    server.service.coordinator = engine = MockEngine()
    own = (
        {"input": "Hi"}
        if "resp" in path
        else {"messages": MESSAGES}
        if re.search("chat|mess", path)
        else {"prompt": "Hi"}
    )
    connection = server.send(
        "POST", path, own | {"max_tokens": 1, "stream": True, "return_progress": is_wanted}
    )
    (job := engine.next_job()).send(PromptProgress(100, 20, 60, 2.0))
    wait_for(lambda: "prompt 60 of 100 (20 cached), about 2 s left" in caplog.text, "the log")
    job.answer([100])
    events = events_in(connection.getresponse().read().decode().removesuffix("data: [DONE]\n\n"))
    told = [each["prompt_progress"] for each in events if "prompt_progress" in each]
    assert told == [{"total": 100, "cache": 20, "processed": 60, "time_ms": 2000}] * is_wanted


def test_each_request_and_refusal_has_one_line_without_its_text(server, caplog):
    caplog.set_level(logging.INFO, "pipe")
    server.ask("/health", method="GET")
    server.ask("/v1/chat/completions?key=secret", {"messages": MESSAGES}, "secret answer")
    wait_for(lambda: caplog.messages, "the log")
    server.ask("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "secret"}]}]}, status=400)
    wait_for(lambda: len(caplog.messages) == 2, "the log")
    lines = [re.sub(r"\d+\.\d+", "T", line).replace("-", "") for line in caplog.messages]
    assert lines == [
        f"#2 POST /v1/chat/completions 200: prompt {len(server.script.request.prompt)} (0 cached), answer 3 "
        "(stop), first token after T s, T tokens/s, T s in all",
        "#3 POST /v1/messages 400 Bad Request: T s in all",
    ]
