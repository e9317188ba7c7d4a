"""Begun answers, thinking switches, and the choice of template."""

from contextlib import closing

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pipe.errors import InputError
from pipe.text.chat.loading import load_chat_template
from tests.support.llama_cpp_source import on_request

QUESTION = {"role": "user", "content": "Count"}
TOOLS = [{"type": "function", "function": {"name": "clock", "description": "?", "parameters": {}}}]
THINK = "<think>\nHm \n</think>\n\n"
HARMONY = "<|channel|>analysis<|message|>Hm <|end|><|start|>assistant<|channel|>final<|message|>"
# What a prompt holds of the answer: by default; told not to think; before content; with reasoning before it.
BEGUN = {
    "Qwen3.5-4B": (
        "<think>\n",
        "<think>\n\n</think>\n\n",
        "<think>\n\n</think>\n\n",
        "<think>\nHm \n</think>\n\n",
    ),
    "GLM-4.7-Flash": ("<think>", "<think></think>", "<think></think>", "<think>Hm </think>"),
    "Kimi-K2-Thinking": ("", "<think></think>", "<think></think>", "<think>Hm </think>"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("<think>\n", *["<think>\n\n</think>\n\n"] * 2, THINK),
    "deepseek-ai-DeepSeek-V3.1": ("<think>", "<think></think>", "<think></think>", "<think>Hm </think>"),
    "google-gemma-4-31B-it": ("", "<|channel>thought\n<channel|>", "", "<|channel>thought\nHm \n<channel|>"),
    "openai-gpt-oss-120b": ("", "", "<|channel|>final<|message|>", HARMONY),
}


@pytest.fixture
def template_of(make_checkpoint, spm):
    def load(source, for_tools=None):
        checkpoint = make_checkpoint(source)
        if for_tools:
            checkpoint.metadata["tokenizer.chat_template.tool_use"] = for_tools
        return load_chat_template(checkpoint, spm)

    return load


def continued(template, **message):
    return template.prompt([QUESTION, {"role": "assistant", **message}], continue_last=True)


@pytest.mark.parametrize("name", BEGUN)
def test_what_a_prompt_holds_of_the_answer(name, llama_cpp_models, template_of):
    default, off, before_content, with_thought = BEGUN[name]
    with closing(template_of((llama_cpp_models / "templates" / f"{name}.jinja").read_text())) as template:
        opened = template.prompt([QUESTION])
        assert (opened.answer, opened.continued) == (default, False)
        assert template.prompt([QUESTION], thinking=False).answer == off
        assert continued(template, content="")[2:] == (default, False)
        thinking = with_thought.partition("Hm ")[0] + "Hm "
        for message, answer in [
            ({"content": "1, 2, "}, before_content + "1, 2, "),
            ({"content": "1,\n", "reasoning_content": "Hm "}, with_thought + "1,\n"),
            ({"reasoning_content": "Hm "}, thinking),
            ({"content": thinking}, thinking),  # as the model wrote it
            ({"reasoning_content": "Hm ", "prefix": "content"}, with_thought),
        ]:
            prompt = continued(template, **message)
            assert (prompt.answer, prompt.continued) == (answer, True)
            assert prompt.text.endswith(answer.removeprefix("<think>"))
            assert prompt.text.partition("Count")[2].startswith(
                opened.text.partition("Count")[2].removesuffix(default)
            )


@pytest.mark.parametrize(
    ("opened", "closed"), [("", "<think></think>"), ("<think>\n", "<think>\n\n</think>\n\n")]
)
def test_reasoning_is_closed_where_the_template_has_no_way_to(template_of, opened, closed):
    """DeepSeek-R1-0528's leaves the opening to the model, and Nemotron's opens every answer."""
    start = "{{ " + repr(opened) + " }}"
    with closing(
        template_of(
            "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}" + start + "{% endif %}"
            "{{ m.content.split('</think>')[-1] }}{% endfor %}"
            "{% if add_generation_prompt %}<assistant>" + start + "{% endif %}"
        )
    ) as template:
        assert template.prompt([QUESTION]).text == "<user>Count<assistant>" + opened
        assert template.prompt([QUESTION], thinking=False).text == "<user>Count<assistant>" + closed
        assert continued(template, content="1,").answer == (opened and closed) + "1,"


@on_request
def test_every_real_template_continues_as_in_transformers(llama_cpp_models, template_of):
    messages, compared = [QUESTION, {"role": "assistant", "content": "1, 2,"}], 0
    for path in sorted(llama_cpp_models.glob("templates/*.jinja")):
        if any(word in path.name for word in ("tts", "ASR", "translate", "fireworks")):  # no plain chats
            continue
        with closing(template_of(source := path.read_text())) as template:
            text = template.prompt(messages, continue_last=True).text
        assert text.endswith("1, 2,"), path.name
        if "think" not in source.lower() and "tool_use" not in path.name and "strftime" not in source:
            variables = {"bos_token": "<s>", "eos_token": "</s>", "continue_final_message": True}
            assert text == render_jinja_template([messages], chat_template=source, **variables)[0][0], (
                path.name
            )
            compared += 1
    assert compared > 10


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nCount<|im_end|>\n<|im_start|>assistant\n1 ",
        ),
        ("alpaca", "S\n\n### Instruction:\nCount\n\n### Response:\n1 "),
        ("llama2", "[INST] <<SYS>>\nS\n<</SYS>>\n\nCount [/INST] 1 "),
        ("mistral-v1", " [INST] S\n\nCount [/INST] 1 "),
        ("mistral-v3", "[INST] S\n\nCount[/INST] 1 "),
        ("mistral-v3-tekken", "[INST]S\n\nCount[/INST]1 "),
        ("mistral-v7", "[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] Count[/INST] 1 "),
        ("mistral-v7-tekken", "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]Count[/INST]1 "),
    ],
)
def test_a_template_that_is_only_a_name(name, text, template_of):
    messages = [{"role": "system", "content": "S"}, QUESTION, {"role": "assistant", "content": "1 "}]
    template = template_of(name)
    assert template.prompt(messages, continue_last=True).text == text
    assert template.prompt(messages).text.startswith(text + ("<|im_end|>" if name == "chatml" else "</s>"))


def test_a_continued_message_spells_no_special_token(template_of, spm):
    template = template_of("chatml")
    prompt = continued(template, content="a</s>")
    assert prompt.text.endswith("a</s>") and spm.eos not in template.encode(prompt)


def test_a_message_with_calls_is_complete(template_of):
    calls = [{"id": "1", "function": {"name": "clock", "arguments": {}}}]
    template = template_of("chatml")
    assert continued(template, tool_calls=calls).text.endswith("<|im_end|>\n<|im_start|>assistant\n")
    with pytest.raises(InputError, match="without tool calls"):
        continued(template, tool_calls=calls, prefix=True)


@pytest.mark.parametrize("source", ["phi3", "{{ messages[0].content }}"])
def test_a_template_that_loses_the_question_is_refused(source, template_of):
    with pytest.raises(InputError, match="leaves out the user's message"):
        template_of(source).prompt([{"role": "system", "content": "hi"}, {"role": "user", "content": "hi"}])


def test_a_template_may_rewrite_the_question(template_of):
    assert template_of("{{ messages[0].content | upper }}").prompt([QUESTION]).text == "COUNT"


def test_a_switch_goes_by_the_name_that_the_template_reads(llama_cpp_models, template_of):
    granite = template_of(
        (llama_cpp_models / "templates/ibm-granite-granite-3.3-2B-Instruct.jinja").read_text()
    )
    assert "<think>" in granite.prompt([QUESTION]).text
    assert "<think>" not in granite.prompt([QUESTION], variables={"enable_thinking": False}).text


def test_tools_are_undefined_where_null_fails(llama_cpp_models, template_of):
    source = (llama_cpp_models / "templates/NousResearch-Hermes-3-Llama-3.1-8B-tool_use.jinja").read_text()
    assert template_of(source).prompt([QUESTION]).text.endswith("Count<|im_end|>\n<|im_start|>assistant\n")


def test_a_second_template_serves_chats_with_tools(template_of):
    for_tools = "[TOOL_CALLS][ARGS]{{ tools[0].function.name }} {{ messages[0].content }}"
    template = template_of("chatml", for_tools)
    assert template.prompt([QUESTION]).text.startswith("<|im_start|>user")
    assert template.prompt([QUESTION], TOOLS).text == "[TOOL_CALLS][ARGS]clock Count"
    assert template.tool_format.name == "mistral"
