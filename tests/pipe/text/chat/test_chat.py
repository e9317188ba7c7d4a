import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import psutil
import pytest
from jinja2.exceptions import SecurityError
from transformers.utils.chat_template_utils import render_jinja_template

from pipe.errors import InputError
from pipe.text.chat import sandbox
from pipe.text.chat.history import with_alternating_roles
from pipe.text.chat.loading import load_chat_template
from pipe.text.tokenizer.tokenizer import load_tokenizer
from tests.support.llama_cpp_source import on_request

QUESTION = [{"role": "user", "content": "Hi"}]
DIALOGUE = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    {"role": "assistant", "content": "Yes?"},
    {"role": "user", "content": "{{ é }} <b>"},
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "<Zürich>"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Sky", "parameters": PARAMETERS}}
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Bern"}}}
TOOL_TURNS = [
    *QUESTION,
    {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Fog", "tool_call_id": "abcdefghi", "name": "weather"},
]


@pytest.fixture
def template_of(make_checkpoint, spm):
    return lambda source=None, name=None: load_chat_template(make_checkpoint(source), spm, name)


def transformers_render(source, messages, **variables):
    defaults = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([messages], chat_template=source, **defaults | variables)[0][0]


def test_real_templates_match_transformers(hub_model):
    checkpoint, tokenizer, reference = hub_model
    template = load_chat_template(checkpoint, tokenizer)
    for messages, tools, prompt in [(QUESTION, None, True), (DIALOGUE, None, False), (DIALOGUE, TOOLS, True)]:
        options = {"tools": tools, "add_generation_prompt": prompt}
        expected = reference.apply_chat_template(messages, tokenize=False, **options)
        assert template.render(messages, **options) == expected
    expected = reference.apply_chat_template(DIALOGUE, add_generation_prompt=True, return_dict=False)
    assert template.encode(DIALOGUE) == expected
    assert template.stop_strings == ()


@pytest.mark.parametrize(
    "source",
    [
        "  {% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m }}\n{% endfor %}\n",
        "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}",
        "{% set x = 1 %}{% generation %}\n{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{{ bos_token }}{{ eos_token }}{{ documents is none }}{{ mood }}{{ absent }}",
    ],
)
def test_the_dialect_is_transformers(source, template_of):
    variables = {"tools": TOOLS, "mood": "calm"}
    assert template_of(source).render(DIALOGUE, **variables) == transformers_render(
        source, DIALOGUE, **variables
    )


def test_special_tokens_in_a_conversation_stay_text(hub_model):
    checkpoint, tokenizer, reference = hub_model
    template = load_chat_template(checkpoint, tokenizer)

    def prompt(text):
        tools = [
            {"type": "function", "function": {"name": "f", "description": text, "parameters": {text: 1}}}
        ]
        call = {"id": "1", "function": {"name": "f", "arguments": {"a": text}}}
        asked = {"role": "assistant", "content": text, "tool_calls": [call]}
        return template.prompt(
            [{"role": "user", "content": text}, asked, {"role": "tool", "content": text}], tools
        )

    spelled = f"a{reference.eos_token}{reference.bos_token}1"
    plain, hostile = (template.encode(prompt(text)) for text in ("plain", spelled))
    controls = [[token for token in tokens if token in tokenizer.control] for tokens in (plain, hostile)]
    assert controls[0] == controls[1] != []
    assert reference.decode(hostile) == prompt(spelled).text == prompt("plain").text.replace("plain", spelled)


def test_a_templates_own_tags_stay_text_except_in_past_answers(make_checkpoint, spm_fields):
    added = {"tokens": ["<think>", "</think>"], "scores": [0.0, 0.0], "token_type": [4, 4]}
    fields = spm_fields | {name: spm_fields[name] + values for name, values in added.items()}
    checkpoint = make_checkpoint("{{ messages[0].content }}<think>{# </think> #}", **fields)
    tokenizer = load_tokenizer(checkpoint)
    template = load_chat_template(checkpoint, tokenizer)
    for role, count in (("user", 0), ("assistant", 1)):
        tokens = template.encode([{"role": role, "content": "a</think>"}])
        assert (tokens.count(tokenizer.size - 1), tokens[-1]) == (count, tokenizer.size - 2)


def test_a_template_without_tools_is_told_of_them(template_of, caplog):
    text = template_of(name="chatml").prompt([*TOOL_TURNS, TOOL_TURNS[-1]], TOOLS).text
    assert "no place for tools" in caplog.text
    assert '"description": "Sky"' in text
    assert text.endswith(
        'Hi<|im_end|>\n<|im_start|>assistant\n<tool_call>\n{"name": "weather", '
        '"arguments": {"city": "Bern"}}\n'
        "</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nFog\n</tool_response>\n"
        "<tool_response>\nFog\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("hub_model", ["gpt-2"], indirect=True)
def test_calls_that_granites_template_would_drop_are_written_for_it(hub_model, caplog):
    checkpoint, tokenizer, reference = hub_model
    written = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Bern"}}]'
    messages = [DIALOGUE[0], *QUESTION, {"role": "assistant", "content": written}, TOOL_TURNS[-1]]
    expected = reference.apply_chat_template(messages, TOOLS, add_generation_prompt=True, return_dict=False)
    template = load_chat_template(checkpoint, tokenizer)
    assert template.encode(template.prompt([DIALOGUE[0], *TOOL_TURNS], TOOLS)) == expected
    assert not caplog.text


def test_strftime_now(template_of):
    before = datetime.now().year
    assert before <= int(template_of("{{ strftime_now('%Y') }}").render(QUESTION)) <= datetime.now().year


def test_reasoning_has_the_names_that_transformers_gives_it(template_of):
    source = "{{ messages[1].thinking }} {{ messages[1].reasoning_content }}"
    expected = transformers_render(source, TOOL_TURNS)
    assert template_of(source).render(TOOL_TURNS) == expected == "Look it up. Look it up."


@pytest.mark.parametrize("empty", ["reasoning_content", "thinking"])
def test_an_empty_field_does_not_hide_the_reasoning_in_another(template_of, empty):
    template = template_of("{{ messages[1].thinking }} {{ messages[1].reasoning_content }}")
    answer = {"role": "assistant", "content": "Yes?", empty: "", "reasoning": "Hm."}
    assert template.render([*QUESTION, answer]) == "Hm. Hm."


def test_a_template_may_change_its_own_copy_of_a_list(template_of):
    template = template_of("{% set _ = messages.append(1) %}{{ messages | length }}")
    assert [template.render(QUESTION), template.render(QUESTION), len(QUESTION)] == ["2", "2", 1]


def test_null_fields_count_as_absent(template_of):
    template = template_of("{{ 'tool_calls' in messages[0] }}")
    assert template.render([{"role": "user", "tool_calls": None}]) == "False"


@pytest.mark.parametrize("wanted", [True, False])
@pytest.mark.parametrize("written", [0, 1, 2])
def test_one_bos_where_one_is_due(wanted, written, make_checkpoint, spm_fields):
    checkpoint = make_checkpoint(
        "{{ bos_token }}" * written + "{{ messages[0].content }}", add_bos_token=wanted, **spm_fields
    )
    tokenizer = load_tokenizer(checkpoint)
    expected = ([1] if wanted or written else []) + tokenizer.encode("Hi")
    assert load_chat_template(checkpoint, tokenizer).encode(QUESTION) == expected


@pytest.mark.parametrize(
    ("name", "prompt", "stop_strings"),
    [
        (
            "alpaca",
            "Be brief.\n\n### Instruction:\nHi\n\n### Response:\nYes?</s>\n\n"
            "### Instruction:\n{{ é }} <b>\n\n### Response:\n",
            ("### Instruction:",),
        ),
        (
            "llama2",
            "[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Yes?</s>[INST] {{ é }} <b> [/INST]",
            (),
        ),
    ],
)
def test_builtin_templates(name, prompt, stop_strings, template_of):
    template = template_of("the file's own", name)
    assert template.render(DIALOGUE) == prompt
    assert template.stop_strings == stop_strings
    tokens = template.encode(DIALOGUE)
    assert (tokens[0], tokens.count(1), tokens.count(2)) == (1, 1, 1)


def test_alpaca_has_a_default_preamble(template_of):
    assert template_of(name="alpaca").render(QUESTION).startswith("Below is an instruction")


@pytest.mark.parametrize("hub_model", ["smollm"], indirect=True)
def test_chatml_is_what_a_chatml_model_uses(hub_model):
    checkpoint, tokenizer, reference = hub_model
    template = load_chat_template(checkpoint, tokenizer, "chatml")
    expected = reference.apply_chat_template(DIALOGUE, add_generation_prompt=True, return_dict=False)
    assert template.encode(DIALOGUE) == expected
    assert template.stop_strings == ()


def test_the_fallback_is_announced(template_of, caplog):
    template = template_of()
    assert "no chat template, so chats use chatml" in caplog.text
    assert template.render(QUESTION) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert template.stop_strings == ("<|im_end|>",)


def test_an_unknown_name(template_of):
    with pytest.raises(InputError, match="'vicuna'; built in: alpaca, chatml, llama2"):
        template_of(name="vicuna")


@pytest.mark.parametrize(
    ("name", "messages", "message"),
    [
        (None, [], "no messages"),
        (None, ["Hi"], "message 0 has no role"),
        (None, [{"role": "user", "content": b"Hi"}], "not plain JSON data: it holds a bytes"),
        (None, [{"role": "user", "content": "\udc00"}], "lone surrogate"),
        ("chatml", [{"role": "user", "content": ["Hi"]}], "content of message 0 is not text"),
        ("llama2", [{"role": "judge", "content": ""}], "no role 'judge'"),
    ],
)
def test_bad_conversations(name, messages, message, template_of):
    with pytest.raises(InputError, match=message):
        template_of("{{ messages[0].content }}", name).encode(messages)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% if %}", "does not parse at line 2"),
        ("{{ raise_exception('roles must alternate') }}", "refused the conversation: roles must alternate"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 'a' * 10**9 }}", "limit of 256 MiB"),
        ("{{ 'a'.ljust(10**9) | length }}", "limit of 256 MiB"),
        ("{% for i in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "limit of 8,388,608 characters"),
        pytest.param("a" * 262_145, "the limit is 262,144", id="long"),
        (7, "is not text"),
    ],
)
def test_a_bad_template_fails_only_when_used(source, message, template_of):
    template = template_of(source)
    with pytest.raises(InputError, match=message):
        template.render(QUESTION)


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ base ** (base ** base) > 0 }}",
    ],
)
def test_a_runaway_is_stopped_in_any_thread_and_the_template_recovers(runaway, template_of, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CPU_SECONDS", 1.0)
    template = template_of("{% if base %}" + runaway + "{% endif %}fine")
    with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="longer than the limit of 1 s"):
        pool.submit(template.render, QUESTION, base=9).result()
    assert template.render(QUESTION) == "fine"


def test_a_conversation_has_a_size_limit(template_of):
    with pytest.raises(InputError, match=r"limit of 16\.0 MiB"):
        template_of("a").render([{"role": "user", "content": "a" * sandbox.MAX_INPUT_BYTES}])


def test_threads_get_their_own_answers(template_of):
    template = template_of("{{ number }}")
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda number: template.render(QUESTION, number=number), range(100)))
    assert answers == list(map(str, range(100)))


def test_the_process_starts_on_use_and_ends_with_the_template(template_of):
    before = set(psutil.Process().children())
    template = template_of("a")
    assert not set(psutil.Process().children()) - before
    template.render(QUESTION)
    (first,) = set(psutil.Process().children()) - before
    template.close()
    assert not first.is_running()
    template.render(QUESTION)
    (second,) = set(psutil.Process().children()) - before
    del template
    assert not second.is_running()


def test_the_process_ends_when_its_parent_is_killed():
    script = (
        "import sys, pipe.text.chat.sandbox as s; t = s.SandboxedTemplate('a'); t.render({});"
        "print('jinja2' in sys.modules, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"False\n"
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    _, alive = psutil.wait_procs([worker], timeout=3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@on_request
def test_llama_cpp_templates_match_transformers(llama_cpp_models, template_of):
    compared = 0
    for path in sorted(llama_cpp_models.glob("templates/*.jinja")):
        source = path.read_text()
        template = template_of(source)
        for messages, tools in [(QUESTION, None), (DIALOGUE, None), (DIALOGUE, TOOLS), (TOOL_TURNS, TOOLS)]:
            try:
                before = transformers_render(source, messages, tools=tools)
            except SecurityError:  # it changes a list, which pipe allows
                continue
            except Exception:
                with pytest.raises(InputError):
                    template.render(messages, tools=tools)
                continue
            text = template.render(messages, tools=tools)
            # Some templates print the time, which may have moved on.
            assert text == before or text == transformers_render(source, messages, tools=tools), path.name
            compared += 1
    assert compared > 250


def test_messages_whose_content_is_not_text_are_not_joined():
    parts = {"role": "user", "content": [{"type": "text", "text": "a"}]}
    with pytest.raises(InputError, match="content must be text"):
        with_alternating_roles([parts, parts])
