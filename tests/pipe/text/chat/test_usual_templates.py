"""The templates for files that have none, against the families' own."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pipe.text.chat.builtin_templates import usual_template
from pipe.text.parsing.answer_formats import find_reasoning_format
from pipe.text.tokenizer.tokenizer import load_tokenizer

MARKERS = {
    "openai-gpt-oss-120b": "<|start|> <|channel|> <|message|> <|end|> <|return|> <|call|>",
    "google-gemma-4-31B-it": "<|turn> <turn|> <|think|>",
    "GLM-4.7-Flash": "[gMASK] <sop> <|user|> <|observation|> <think>",
    "Qwen-Qwen3-0.6B": "<|im_start|> <|im_end|> <think>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[INST] [SYSTEM_PROMPT] <SPECIAL_999>",
    "ibm-granite-granite-3.3-2B-Instruct": "<|start_of_role|> <|end_of_role|> <|end_of_text|>",
    "meta-llama-Llama-3.1-8B-Instruct": "<|start_header_id|> <|end_header_id|> <|eot_id|>",
}
TURNS = (("system", "Be brief."), ("user", "One?"), ("assistant", "Two."), ("user", "Three?"))
CHAT = [{"role": role, "content": content} for role, content in TURNS]
LLAMA_DATES = "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"  # only since Llama 3.1


@pytest.fixture
def usual(make_checkpoint):
    def usual(markers):
        tokens = markers.split()
        checkpoint = make_checkpoint(
            model="gpt2", pre="gpt-2", tokens=tokens, token_type=[3] * len(tokens), merges=[]
        )
        return usual_template(load_tokenizer(checkpoint))

    return usual


def rendered(source, chat, **variables):
    prompts, _ = render_jinja_template(
        [chat],
        chat_template=source,
        add_generation_prompt=True,
        bos_token="<s>",
        eos_token="</s>",
        **variables,
    )
    return prompts[0]


@pytest.mark.parametrize("name", MARKERS)
def test_a_plain_chat_is_written_as_by_the_familys_template(usual, llama_cpp_models, name):
    _, ours = usual(MARKERS[name])
    theirs = (llama_cpp_models / "templates" / f"{name}.jinja").read_text()
    adds_system_message = any(family in name for family in ("granite", "Llama", "Ministral"))
    for chat in [CHAT] if adds_system_message else [CHAT, CHAT[1:]]:
        for thinks in (True, False):
            expected = rendered(theirs, chat, enable_thinking=thinks).replace(LLAMA_DATES, "")
            assert rendered(ours, chat, enable_thinking=thinks) == expected
    if not adds_system_message:
        assert find_reasoning_format(ours) is find_reasoning_format(theirs)


def test_gemma3_has_gemma2s_turns_and_a_system_message_within_the_first(usual, llama_cpp_models):
    _, ours = usual("<start_of_turn> <end_of_turn>")
    theirs = (llama_cpp_models / "templates" / "google-gemma-2-2b-it.jinja").read_text()
    assert rendered(ours, CHAT[1:]) == rendered(theirs, CHAT[1:])
    assert rendered(ours, CHAT) == rendered(theirs, CHAT[1:]).replace("One?", "Be brief.\n\nOne?")


def test_llama4(usual):
    _, source = usual("<|header_start|> <|header_end|> <|eot|>")
    assert rendered(source, CHAT[1:2]) == (
        "<s><|header_start|>user<|header_end|>\n\nOne?<|eot|><|header_start|>assistant<|header_end|>\n\n"
    )


@pytest.mark.parametrize("markers", ["<s> </s>", "<|im_start|> <|start_header_id|> <|eot_id|>"])
def test_other_vocabularies_have_none(usual, markers):
    assert usual(markers) is None
