"""Each template gets a reasoning effort that it knows."""

from contextlib import closing

import pytest

from pipe.text.chat.efforts import known_effort
from pipe.text.chat.loading import load_chat_template

ASKED = ("minimal", "low", "medium", "high", "xhigh", "max", "7")


@pytest.mark.parametrize(
    ("named", "given"),
    [
        ("", "low low medium high high high 7"),
        ('"medium"', "low low medium high high high 7"),  # gpt-oss names only its default
        ("'xhigh' 'medium' 'low'", "low low medium xhigh xhigh xhigh 7"),  # Qwen 3.8
        ("'low' 'high' 'max'", "low low high high max max 7"),  # GLM-5.3
        ("'max'", "low low medium high max max 7"),  # DeepSeek V4
        ('"minimal" "low" "high"', "minimal low high high high high 7"),
    ],
)
def test_the_nearest_level_that_a_template_names(named, given):
    assert [known_effort(effort, named) for effort in ASKED] == given.split()


def test_a_templates_own_variable_is_left_as_it_is(make_checkpoint, spm):
    source = "{{ messages[0].content }} {{ reasoning_effort }}{# 'low' 'xhigh' #}"
    chat = [{"role": "user", "content": "Hi"}]
    with closing(load_chat_template(make_checkpoint(source), spm)) as template:
        assert template.prompt(chat, effort="high").text == "Hi xhigh"
        assert template.prompt(chat, (), {"reasoning_effort": "high"}, effort="low").text == "Hi high"
