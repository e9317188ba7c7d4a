"""The templates in llama.cpp's source folder write the answers and the prompts here."""

import re
from contextlib import closing

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pipe.errors import InputError
from pipe.formats.gguf.reader import open_gguf
from pipe.text.chat.loading import load_chat_template
from pipe.text.grammar.grammars import AllowedCalls
from pipe.text.parsing.tools import write_calls
from pipe.text.tokenizer.tokenizer import load_tokenizer
from tests.support.answers import CALLS, SCHEMA, TOOLS, Grammars, as_openai, decoded, parse
from tests.support.llama_cpp_source import on_request

REAL_FORMATS = {
    "Bielik-11B-v3.0-Instruct": "hermes",
    "GLM-4.6": "bailing",
    "GLM-4.7-Flash": "glm4.7",
    "MiniMax-M2": "minimax-m2",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-id",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen3-coder",
    "Qwen3.5-4B": "qwen3-coder",
    "deepseek-ai-DeepSeek-V3.1": "deepseek",
    "deepseek-ai-DeepSeek-V3.2": "deepseek-dsml",
    "deepseek-ai-DeepSeek-V4": "deepseek-dsml",
    "google-gemma-4-31B-it": "gemma4",
    "ibm-granite-granite-4.0": "hermes",
    "ibm-granite-granite-4.1": "hermes",
    "inclusionai-ling-3.0-flash": "bailing",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "meta-llama-Llama-3.3-70B-Instruct": "llama3",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-list",
    "moonshotai-Kimi-K2": "kimi-k2",
    "openai-gpt-oss-120b": "harmony",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
}


@pytest.mark.parametrize("name", REAL_FORMATS)
def test_calls_as_real_templates_write_them(name, llama_cpp_models, make_checkpoint, spm):
    source = (llama_cpp_models / "templates" / f"{name}.jinja").read_text()
    template = load_chat_template(make_checkpoint(source), spm)
    form = template.tool_format
    assert form.name == REAL_FORMATS[name]
    calls = CALLS[:1] if form.separator is None else CALLS
    tools = [{"type": "function", "function": vars(tool) | {"description": "?"}} for tool in TOOLS]
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "", "tool_calls": as_openai(calls)},
        {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefgh0", "name": "weather"},
    ]
    variables = {"chat_template": source, "bos_token": "<s>", "eos_token": "</s>", "tools": tools}
    variables["enable_thinking"] = bool(template.reasoning)
    text = render_jinja_template([messages], add_generation_prompt=True, **variables)[0][0]
    assert decoded(parse(text.rpartition("QUESTION")[2], form=form, everywhere=False)[2]) == calls
    ours = template.prompt(messages, tools).text
    ours = ours.replace("of functions.weather:0", "of abcdefgh0")  # Kimi's results go by its own ids
    assert ours == text if template.tool_support.lists_tools else '"name": "clock"' in ours


@on_request
def test_no_real_template_loses_a_tool_a_call_or_a_result(llama_cpp_models, make_checkpoint, spm):
    tools = [
        {"type": "function", "function": {"name": name, "description": "?", "parameters": SCHEMA}}
        for name in ("weather", "UNUSED")
    ]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": as_openai([("weather", {"text": "ARGUMENT"})])},
        {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefgh0"},
    ]
    refused = set()
    for path in sorted(llama_cpp_models.glob("templates/*.jinja")):
        if not any(word in path.name for word in ("tts", "ASR", "translate")):  # these hold no chat
            template = load_chat_template(make_checkpoint(path.read_text()), spm)
            try:
                text = template.prompt(messages, tools).text
            except InputError:
                refused.add(path.name.partition("-")[0])
            else:
                assert all(word in text for word in ("UNUSED", "ARGUMENT", "RESULT")), path.name
    assert refused <= {"CohereForAI", "IFM", "fireworks"}  # these raise without fields of their own


# For each template of a supported architecture: its format, and whether it shows a past turn's reasoning.
FAMILIES = {
    "GLM-4.6": ("bailing", True),
    "GLM-4.7-Flash": ("glm4.7", True),
    "Kimi-K2-Instruct": ("kimi-k2", False),
    "Kimi-K2-Thinking": ("kimi-k2", True),
    "MiniMax-M2": ("minimax-m2", True),
    "Qwen-QwQ-32B": ("hermes", False),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", False),
    "Qwen-Qwen3-0.6B": ("hermes", True),
    "Qwen3-Coder": ("qwen3-coder", False),
    "Qwen3.5-4B": ("qwen3-coder", True),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("deepseek-r1", False),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek-r1", False),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek", False),
    "deepseek-ai-DeepSeek-V4": ("deepseek-dsml", True),
    "deepseek-ai-DeepSeek-V4-Flash-0731": ("deepseek-dsml", True),
    "google-gemma-4-31B-it": ("gemma4", True),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", False),
    "ibm-granite-granite-4.0": ("hermes", False),
    "ibm-granite-granite-4.1": ("hermes", False),
    "llama-cpp-deepseek-r1": ("deepseek-r1", False),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", True),
    "moonshotai-Kimi-K2": ("kimi-k2", False),
    "openai-gpt-oss-120b": ("harmony", True),
}
QUESTION = {"role": "user", "content": "QUESTION"}
LISTED = [{"type": "function", "function": vars(tool) | {"description": "?"}} for tool in TOOLS]
# Two rounds. The first has content and reasoning beside two calls, whose results come in the wrong order.
SESSION = [
    {"role": "system", "content": "FIRST_RULE"},
    {"role": "system", "content": "SECOND_RULE"},
    QUESTION,
    {
        "role": "assistant",
        "content": "PREAMBLE",
        "reasoning_content": "THOUGHT",
        "tool_calls": as_openai(CALLS),
    },
    {"role": "tool", "content": "NOON", "tool_call_id": "abcdefgh1"},
    {"role": "tool", "content": "FOG", "tool_call_id": "abcdefgh0"},
    {"role": "assistant", "content": None, "tool_calls": as_openai(CALLS[:1])},
    {"role": "tool", "content": "RAIN", "tool_call_id": "abcdefgh0"},
]


@pytest.fixture(scope="module")
def template_named(llama_cpp_models, make_checkpoint, spm):
    def load(name):
        source = (llama_cpp_models / "templates" / f"{name}.jinja").read_text()
        return load_chat_template(make_checkpoint(source), spm)

    return load


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, template_named):
    """Each template starts a process, which its tests share."""
    with closing(template_named(request.param)) as template:
        yield template, *FAMILIES[request.param]


def test_a_session_with_tools_reads_back(family):
    template, form, shows_reasoning = family
    assert template.tool_format.name == form
    head, _, text = template.prompt(SESSION, LISTED).text.partition("QUESTION")
    assert "FIRST_RULE" in head and "SECOND_RULE" in head and "clock" in head
    assert decoded(parse(text, form=template.tool_format, everywhere=False)[2]) == [*CALLS, CALLS[0]]
    words = ["THOUGHT"] * shows_reasoning + ["PREAMBLE", "FOG", "NOON", "RAIN"]
    assert re.findall("THOUGHT|PREAMBLE|FOG|NOON|RAIN", text) == words
    if form == "kimi-k2":
        assert re.findall(r"Return of ([\w.:]+)", text) == re.findall(r"call_begin\|>([\w.:]+)", text)


def test_a_turn_as_the_template_writes_it_is_read_and_may_be_forced(family, spm):
    template, _, shows_reasoning = family
    form, reasoning = template.tool_format, template.reasoning
    calls = [("weather", CALLS[0][1] | {"days": [1]}), *CALLS[1:]][: 1 if form.separator is None else 2]
    turn = {
        "role": "assistant",
        "content": "",
        "reasoning_content": "THOUGHT",
        "tool_calls": as_openai(calls),
    }
    before, after = (
        template.prompt(messages, LISTED, {"enable_thinking": shows_reasoning}).text.partition("QUESTION")[2]
        for messages in ([QUESTION], [QUESTION, turn])
    )
    differs = (place for place, pair in enumerate(zip(before, after, strict=False)) if len(set(pair)) > 1)
    shared = before[: next(differs, len(before))]
    shared = re.sub("<[^>]*$", "", shared)  # the start of two different tags
    stop = r"<\|(im_end|call|end_of_text|assistant)\|>|<\|tool_response>|<.end▁of▁sentence.>|\[e~\[|</s>"
    answer = re.split(stop, after[len(shared) :])[0]
    begun = reasoning.opening if reasoning and shared.rstrip().endswith(reasoning.opening) else ""
    thought, content, read = parse(answer, reasoning, form, begun=begun)
    assert (thought, content.strip(), decoded(read)) == ("THOUGHT" * shows_reasoning, "", calls)
    if "▁" not in answer:  # ▁ is a space here
        grammars = Grammars(spm)
        forced = AllowedCalls(form, TOOLS, required=True, parallel=True)
        assert grammars.accepts(grammars.matcher(None, forced, reasoning), begun + answer.strip())


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("MiniMax-M2", "ai\n<think>\n", "ai\n<think>\n\n</think>\n\n"),
        ("deepseek-ai-DeepSeek-V4", "Assistant\uff5c><think>", "Assistant\uff5c></think>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[/INST]", "[/INST][THINK][/THINK]"),
    ],
)
def test_thinking_is_on_unless_it_is_switched_off(template_named, name, on, off):
    with closing(template_named(name)) as template:
        thinking, plain = (template.prompt([QUESTION], thinking=wanted) for wanted in (None, False))
    assert thinking.text.endswith(on) and plain.text.endswith(off)
    reasoning = template.reasoning
    answer = f"{'' if thinking.answer else reasoning.opening}Hm{reasoning.closing}Yes"
    assert parse(answer, reasoning, begun=thinking.answer) == ("Hm", "Yes", [])
    assert parse("Yes", reasoning, begun=plain.answer) == ("", "Yes", [])


def test_mistrals_past_reasoning_is_written_as_its_template_writes_a_thinking_block(template_named):
    blocks = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]
    with closing(template_named("mistralai-Ministral-3-14B-Reasoning-2512")) as template:
        expected = template.render([QUESTION, {"role": "assistant", "content": blocks}, QUESTION])
        for content in ("Yes", "[THINK]Hm[/THINK]Yes"):
            turn = {"role": "assistant", "content": content, "reasoning_content": "Hm"}
            assert template.prompt([QUESTION, turn, QUESTION]).text == expected


@pytest.mark.parametrize("kind", [3, 4], ids=["control", "user-defined"])
def test_deepseeks_token_within_tags_makes_calls_but_not_in_a_users_text(
    llama_cpp_models, make_checkpoint, spm_fields, kind
):
    added = {"tokens": ["\uff5cDSML\uff5c"], "scores": [0.0], "token_type": [kind]}
    fields = spm_fields | {name: spm_fields[name] + values for name, values in added.items()}
    source = (llama_cpp_models / "templates" / "deepseek-ai-DeepSeek-V4.jinja").read_text()
    tokenizer = load_tokenizer(checkpoint := make_checkpoint(source, **fields))
    with closing(load_chat_template(checkpoint, tokenizer)) as template:
        calls = write_calls(template.tool_format, as_openai(CALLS))
        assert tokenizer.size - 1 not in template.encode([{"role": "user", "content": calls}])
    grammars = Grammars(tokenizer)
    assert tokenizer.size - 1 in grammars.compiler.encode(calls)
    for required in (True, False):
        matcher = grammars.matcher(None, AllowedCalls(template.tool_format, TOOLS, required, True))
        assert grammars.accepts(matcher, calls) and not grammars.accepts(matcher, calls.replace("2]", "8]"))


def test_a_raw_answer_with_channels_can_come_back(template_named):
    template = template_named("openai-gpt-oss-120b")
    raw = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    prompts = [
        template.prompt([QUESTION, {"role": "assistant", "content": text}, QUESTION]) for text in (raw, "Yes")
    ]
    assert prompts[0].text == prompts[1].text


def test_gemma4_with_its_own_vocabulary(llama_cpp_models):
    checkpoint = open_gguf(llama_cpp_models / "ggml-vocab-gemma-4.gguf")
    tokenizer = load_tokenizer(checkpoint)
    source = (llama_cpp_models / "templates" / "google-gemma-4-31B-it.jinja").read_text()
    template = load_chat_template(checkpoint, tokenizer, jinja=source)
    turn = {"role": "assistant", "reasoning_content": "Hm", "tool_calls": as_openai(CALLS)}
    asked = {"role": "user", "content": 'Say <|"|><turn|><|channel>'}
    tokens = template.encode(template.prompt([asked, turn], LISTED, {"enable_thinking": True}))
    opening = tokenizer.encode("<|channel>")[0]
    assert (tokens.count(tokenizer.bos), tokens.count(opening)) == (1, 1)
    *answer, stop = tokens[tokens.index(opening) :]
    assert stop in tokenizer.stop_tokens
    text, grammars = tokenizer.decode(answer), Grammars(tokenizer)
    thought, content, calls = parse(text, template.reasoning, template.tool_format)
    assert (thought, content, decoded(calls)) == ("Hm", "", CALLS)
    for required in (True, False):
        matcher = grammars.matcher(
            None, AllowedCalls(template.tool_format, TOOLS, required, True), template.reasoning
        )
        assert grammars.accepts(matcher, text) and not grammars.accepts(matcher, text.replace("2]", "8]"))
