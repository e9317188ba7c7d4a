"""Requests as real clients send them, through the openai package. A mock engine says what a model would."""

import json
import logging
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest

from launch import api
from launch.frontend.options import GenerationOptions
from launch.frontend.processor import Processor
from launch.server import handler, wire
from launch.server.api import fields
from launch.server.api.bodies import TextBody
from launch.server.api.chat_body import ChatBody
from launch.server.service import Service
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from tests.support.serving import MockEngine, ScriptedEngine, openai_client, served

# As Qwen's, it trims messages, and opens or closes the reasoning. Its first line shows the effort.
TEMPLATE = """[{{ reasoning_effort }}]{% for m in messages %}
<{{ m.role }}>{{ "<think>" + m.reasoning_content + "</think>" if m.reasoning_content }}{{ m.content | trim }};
{%- endfor %}
{% if add_generation_prompt %}<assistant><think>{{ "" if enable_thinking else "</think>" }}{% endif %}"""
QUESTION = {"role": "user", "content": "Count"}
BEGUN = {"role": "assistant", "content": "1, 2, "}
OPEN, CLOSED = "<assistant><think>", "<assistant><think></think>"
# What SillyTavern sends to llama.cpp with a preset that sets a repetition penalty.
SILLY_TAVERN = {
    **{"prompt": "Once", "model": "", "stream": False, "cache_prompt": True, "n": 1, "grammar": ""},
    **dict.fromkeys(("max_new_tokens", "max_tokens", "n_predict", "num_predict"), 300),
    **dict.fromkeys(("truncation_length", "num_ctx", "rep_pen_range", "repeat_last_n"), 16384),
    **dict.fromkeys(("rep_pen", "repetition_penalty", "repeat_penalty"), 1.1),
    **{"stop": ["\nUser:"], "stopping_strings": ["\nUser:"]},
    **dict.fromkeys(("typical_p", "typical", "tfs", "smoothing_curve", "guidance_scale", "rep_pen_slope"), 1),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "skew", "min_tokens", "smoothing_factor"), 0),
    **dict.fromkeys(("dry_multiplier", "dry_penalty_last_n", "max_tokens_second", "top_a", "min_keep"), 0),
    **dict.fromkeys(("mirostat", "mirostat_mode", "xtc_probability", "nsigma", "top_n_sigma"), 0),
    **dict.fromkeys(("add_bos_token", "include_reasoning"), True),
    **dict.fromkeys(("ban_eos_token", "ignore_eos", "skip_special_tokens"), False),
    **{"temperature": 0.7, "top_p": 0.5, "top_k": 40, "min_p": 0, "logprobs": 10, "n_probs": 10},
    **{"dry_allowed_length": 2, "dry_base": 1.75, "dry_sequence_breakers": ["\n", ":"], "xtc_threshold": 0.1},
    **{"mirostat_tau": 5, "mirostat_eta": 0.1, "adaptive_target": -0.01, "adaptive_decay": 0.9},
    **{"custom_token_bans": "", "banned_strings": [], "negative_prompt": "", "logit_bias": [[7, False]]},
    **{"api_type": "llamacpp", "api_server": "http://127.0.0.1:8080"},
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
}
OLDER_SAMPLERS = ["top_k", "tfs_z", "typical_p", "top_p", "min_p", "temperature"]


@pytest.fixture(scope="module")
def server(smol):
    with closing(Processor(smol, Settings(context=512, parallel=1), jinja=TEMPLATE)) as model:
        service = Service(model, "smol", GenerationOptions())
        with served(service) as send, openai_client(send) as client:
            yield SimpleNamespace(service=service, model=model, send=send, client=client)


@pytest.fixture(autouse=True)
def engine(server):
    server.service.defaults, server.service.unknown_fields = GenerationOptions(), fields.UnknownFields()
    server.service.coordinator = ScriptedEngine(server.model.tokenizer)
    return server.service.coordinator


@pytest.fixture
def chat(server):
    def ask(*messages, stream=False, **body):
        create = server.client.chat.completions.create
        reply = create(model="m", messages=messages or [QUESTION], stream=stream, extra_body=body)
        return [chunk.choices[0].delta for chunk in reply] if stream else reply.choices[0]

    return ask


def native(server, body):
    return server.client.post(f"http://127.0.0.1:{server.send.port}/completion", body=body, cast_to=object)


def test_a_last_answer_is_continued_and_only_the_new_text_comes_back(chat, engine):
    engine.text = " 3"
    assert chat(QUESTION, BEGUN).message.content == " 3"
    assert engine.prompt.endswith(f"<user>Count;{CLOSED}1, 2, ")
    assert "".join(delta.content or "" for delta in chat(QUESTION, BEGUN, stream=True)) == " 3"
    assert chat(QUESTION, BEGUN, echo=True).message.content == "1, 2,  3"


def test_reasoning_is_continued(chat, engine):
    engine.text = " so.</think>3"
    message = chat(QUESTION, {"role": "assistant", "reasoning_content": "Hm,"}).message
    assert engine.prompt.endswith(OPEN + "Hm,")
    assert (message.reasoning_content, message.content) == (" so.", "3")


@pytest.mark.parametrize(
    ("flag", "in_message", "body", "end"),
    [
        (False, {}, {}, "1, 2,;" + OPEN),
        (False, {"prefix": True}, {}, "1, 2, "),
        (False, {}, {"continue_final_message": True, "add_generation_prompt": False}, "1, 2, "),
        (False, {}, {"add_generation_prompt": False}, "1, 2,;"),
        (True, {}, {"add_generation_prompt": False}, "1, 2, "),
        (True, {}, {"add_generation_prompt": True}, "1, 2,;" + OPEN),
        (True, {}, {"continue_final_message": False}, "1, 2,;" + OPEN),
        (True, {"prefix": False}, {}, "1, 2,;" + OPEN),
        (True, {"reasoning_content": "Hm"}, {"continue_final_message": "reasoning_content"}, OPEN + "Hm"),
    ],
)
def test_what_says_whether_to_continue(server, chat, engine, flag, in_message, body, end):
    server.service.defaults = GenerationOptions(prefill_assistant=flag)
    chat(QUESTION, BEGUN | in_message, **body)
    assert engine.prompt.endswith(end)


@pytest.mark.parametrize(
    ("body", "thinks", "effort"),
    [
        ({"reasoning_effort": "high"}, True, "high"),
        ({"reasoning_effort": "none"}, False, ""),
        ({"reasoning": {"effort": "low"}}, True, "low"),
        ({"reasoning": {"enabled": False}}, False, ""),
        ({"reasoning": {"max_tokens": 0}}, False, ""),
        ({"thinking": {"type": "enabled", "budget_tokens": 99}}, True, ""),
        ({"thinking": {"type": "disabled"}}, False, ""),
        ({"think": "medium"}, True, "medium"),
        ({"thinking_budget_tokens": 0}, False, ""),
        *(
            ({name: on}, on, "")
            for on in (True, False)
            for name in ("think", "enable_thinking", "include_reasoning")
        ),
        *(({"chat_template_kwargs": {"thinking": on}}, on, "") for on in (True, False)),
    ],
)
def test_a_requests_switch_outranks_any_flag(server, chat, engine, body, thinks, effort):
    off = GenerationOptions(thinking=False, reasoning_effort="none", reasoning_budget=0)
    flags = off if thinks else GenerationOptions(thinking=True, reasoning_effort="high")
    server.service.defaults = replace(flags, template_variables={"enable_thinking": not thinks})
    chat(**body)
    assert engine.prompt == f"[{effort}]<user>Count;" + (OPEN if thinks else CLOSED)


@pytest.mark.parametrize(
    ("flags", "end"), [({}, OPEN), ({"thinking": False}, CLOSED), ({"reasoning_budget": 0}, CLOSED)]
)
def test_a_model_thinks_unless_a_flag_says_otherwise(server, chat, engine, flags, end):
    server.service.defaults = GenerationOptions(**flags)
    chat()
    assert engine.prompt.endswith(end)


@pytest.mark.parametrize(
    "body",
    [
        {"thinking_budget_tokens": 7},
        {"reasoning_budget_tokens": 7},
        {"thinking": {"budget_tokens": 7}},
        {"reasoning": {"max_tokens": 7}},
    ],
)
def test_a_budget_reaches_the_model(server, chat, monkeypatch, body):
    seen, real = [], server.model.chat
    monkeypatch.setattr(server.model, "chat", lambda *given: seen.append(given[1]) or real(*given))
    chat(**body, reasoning_budget_message="Enough.")
    assert (seen[0].reasoning_budget, seen[0].reasoning_budget_message) == (7, "Enough.")


def test_where_the_reasoning_goes(server, chat, engine):
    engine.text = "Hm</think>3"
    assert chat(reasoning={"exclude": True}).message.to_dict() == {
        "role": "assistant",
        "content": "3",
        "refusal": None,
    }
    server.service.defaults = GenerationOptions(reasoning_format="none")
    assert chat().message.content == "Hm</think>3"
    assert chat(reasoning_format="deepseek").message.reasoning_content == "Hm"


def test_older_and_foreign_forms_of_messages(chat, engine):
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
        {"type": "text", "text": "So"},
    ]
    called = {"role": "assistant", "content": parts, "function_call": {"name": "clock", "arguments": "{}"}}
    choice = chat(QUESTION, called, {"role": "function", "name": "clock", "content": "Noon"}, n_probs=2)
    assert all(text in engine.prompt for text in ("<think>Hm</think>So", '"name": "clock"', "Noon"))
    assert engine.request.logprobs == 2 and choice.logprobs.content


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"continue_final_message": True}, "only a last message of the assistant's"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot be true"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "must be true or false"),
        ({"thinking": {"type": "sometimes"}}, "thinking.type"),
        ({"response_format": "json"}, "response_format: should be an object"),
        ({"cache_salt": "a" * 1025}, "cache_salt"),
        ({"dry_multiplier": 0.8}, "dry_multiplier is not supported"),
        ({"xtc_probability": 0.5, "samplers": "kpx"}, "xtc_probability is not supported"),
        ({"dry_multiplier": 0.8, "samplers": ["dry", "top_k"]}, "dry_multiplier is not supported"),
        ({"xtc_probability": 0.5, "samplers": ["xtc"]}, "xtc_probability is not supported"),
        ({"typical_p": 0.5, "samplers": ["typ_p"]}, "typical_p is not supported"),
        ({"top_n_sigma": 1, "samplers": ["top_n_sigma"]}, "top_n_sigma is not supported"),
        ({"adaptive_target": 0.5, "samplers": ["adaptive_p"]}, "adaptive_target is not supported"),
        ({"samplers": ["top_k", "penalties"], "repeat_penalty": 2}, "top_k comes before penalties"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"functions": [{"name": "clock"}]}, "functions is not supported"),
    ],
)
def test_refusals(chat, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(**body)


def test_a_long_prompt_is_refused_in_the_words_that_clients_look_for(chat, monkeypatch):
    with pytest.raises(
        openai.BadRequestError, match=r"prompt is too long.*exceeds the available context size"
    ) as refusal:
        chat({"role": "user", "content": "word " * 600})
    assert refusal.value.code == "context_length_exceeded"
    monkeypatch.setattr(wire, "MAX_BODY_BYTES", 100)
    with pytest.raises(openai.APIStatusError, match=r"413.*prompt is too long"):
        chat({"role": "user", "content": "word " * 20})


def test_every_field_of_the_openai_package_is_known(server):
    kinds = (openai.types.chat.completion_create_params, openai.types.completion_create_params)
    for kind, body in zip(kinds, (ChatBody, TextBody), strict=True):
        names = fields.unify_spellings(dict.fromkeys(kind.CompletionCreateParamsStreaming.__annotations__, 1))
        assert not [
            name
            for name in names.keys() - body.model_fields - vars(SamplingParams()).keys()
            if not fields.is_known(name)
        ]


@pytest.mark.parametrize(
    ("older", "penalty"), [({}, 1.1), ({"samplers": OLDER_SAMPLERS, "json_schema": {}}, 1)]
)
def test_silly_tavern(server, engine, older, penalty):
    reply = native(server, SILLY_TAVERN | older)
    assert reply["content"] == "Yes" and reply["completion_probabilities"]
    request, sampling = engine.request, engine.request.sampling
    assert (request.max_tokens, request.logprobs, request.constraint) == (300, 10, None)
    assert (sampling.temperature, sampling.top_p, sampling.repeat_penalty) == (0.7, 0.5, penalty)


def test_a_long_penalty_window_is_refused_only_where_it_would_count(server, engine, monkeypatch):
    monkeypatch.setattr(server.model, "plan", replace(server.model.plan, context=131_072))
    assert native(server, SILLY_TAVERN)["content"] == "Yes"
    assert engine.request.sampling.repeat_last_n == 8192
    long = SILLY_TAVERN | {"prompt": [7] * 7893}
    assert native(server, long | {"repeat_penalty": 1})["content"] == "Yes"
    with pytest.raises(openai.BadRequestError, match="lower repeat_last_n"):
        native(server, long)


def test_open_web_ui(chat, engine):
    ollamas = {
        "num_ctx": 2048,
        "num_keep": 24,
        "num_gpu": 0,
        "use_mmap": True,
        "keep_alive": "5m",
        "tfs_z": 2,
    }
    deltas = chat(stream=True, think=False, mirostat=0, typical_p=2, verbosity="low", top_k=3, **ollamas)
    assert "".join(delta.content or "" for delta in deltas) == "Yes" and engine.request.sampling.top_k == 3


def test_samplers_that_are_not_listed_are_off_and_the_order_of_idle_ones_is_free(chat, engine):
    chat(samplers=["temp", "Top-K", "top_p"], top_p=1, temperature=0.5, typical_p=0.5, presence_penalty=1)
    assert engine.request.sampling == SamplingParams(temperature=0.5, top_p=1, min_p=0)


def test_response_fields(server):
    wanted = ["content", "generation_settings/n_predict", "absent"]
    reply = native(server, {"prompt": "a", "n_predict": 5, "response_fields": wanted})
    assert reply == {"content": "Yes", "generation_settings/n_predict": 5}


def test_unknown_names_are_logged_once_escaped_and_up_to_a_limit(chat, caplog, monkeypatch):
    monkeypatch.setattr(fields, "MAX_LOGGED_NAMES", 3)
    for names in (["temprature", "user"], ["temprature", "a\n\x1b"], ["b", "c"], ["d"]):
        chat(**dict.fromkeys(names, "secret"))
    logged = [record.getMessage().partition(": ")[2] for record in caplog.records if record.name == "pipe"]
    assert logged == ["'temprature'", r"'a\n\x1b'", "'b'; no further names will be logged"]


def test_half_a_surrogate_pair_is_replaced(server, engine):
    text, mended = "a\ud83d \ude00\ud83d😀\\ud83d\ud83d", "a\ufffd \ufffd\ufffd😀\\ud83d\ufffd"
    call = {"function": {"name": "clock", "arguments": json.dumps({"a": "b\ud83d"})}}
    messages = [QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
    server.client.post(
        "/chat/completions", content=json.dumps({"messages": messages}).encode(), cast_to=object
    )
    assert mended in engine.prompt and '{"a": "b\ufffd"}' in engine.prompt
    raw = json.dumps({"prompt": "\ude00a\ud83d"}, ensure_ascii=False).encode(errors="surrogatepass")
    server.client.post("/completions", content=raw, cast_to=object)
    assert engine.prompt == "\ufffda\ufffd"


def test_pythons_chat_continues_and_mends_too(server, engine):
    pipeline = api.Pipeline.__new__(api.Pipeline)  # around the mock engine
    pipeline._model, pipeline._coordinator = server.model, engine
    messages = [{"role": "user", "content": "a\ud83d"}, BEGUN]
    assert pipeline.chat(messages).text == "Yes" and engine.prompt.endswith(f"a\ufffd;{CLOSED}1, 2, ")
    pipeline.chat(messages, continue_final_message=False, thinking=False)
    assert engine.prompt.endswith("1, 2,;" + CLOSED)
    pipeline.generate("\udc00b", stop="\ud83d")
    assert engine.prompt == "\ufffdb"


def test_the_first_chunk_comes_with_the_first_token(server, monkeypatch):
    monkeypatch.setattr(handler, "PING_SECONDS", 0.01)
    server.service.coordinator = engine = MockEngine()
    streaming = server.client.chat.completions.with_streaming_response
    with streaming.create(model="m", messages=[QUESTION], stream=True) as response:
        lines = response.iter_lines()
        assert next(lines) == ":"
        engine.next_job().answer([100])
        first = next(line for line in lines if line.startswith("data"))
    assert json.loads(first[6:])["choices"][0]["delta"]["role"] == "assistant"


def test_an_offer_to_upgrade_is_declined_quietly(server, caplog):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    for _ in range(2):  # on one connection
        reply = server.client.chat.completions.create(model="m", messages=[QUESTION], extra_headers=offer)
        assert reply.choices[0].message.reasoning_content == "Yes"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_llama_cpps_random_seed_draws_one_and_no_other_choice_does(server, chat, engine):
    chat(seed=2**32 - 1)
    assert engine.request.sampling.seed is None
    chat(seed=2**32 - 2, n=2)
    assert engine.request.sampling.seed is not None


@pytest.mark.parametrize("limit", [None, -1, -2])
def test_choices_without_a_limit_share_the_log_probabilities_of_a_long_context(
    server, chat, engine, monkeypatch, limit
):
    monkeypatch.setattr(server.model, "plan", replace(server.model.plan, context=131_072))
    chat(n=2, logprobs=True, top_logprobs=7, max_tokens=limit)
    assert engine.request.max_tokens == 2**20 // 2 // 8
