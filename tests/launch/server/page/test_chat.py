import re
from copy import copy
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from pipe.protocol.request import PromptProgress, Token
from tests.support.page import KEY, MARKUP, answer_with, next_poll, say, send
from tests.support.serving import MockEngine

MARKDOWN = """\
# Steps
Use **bold**, *stress*, `a<b`, snake_case_name, 2 * 3 * 4 and [a link](https://example.com/a_(b)).

3. First:
   ```python
   def f(x):
       return x  # **not bold**
   ```
4. Second
   - inner

> quoted

| a | b |
|---|---|
| 1 | `x \\| y` |
"""
LITERAL = [
    *("(a+b)*(c+d)*(e+f)", "x[i]*y[j]*z", "2*(3+4)*5 and (1+2)*3*4", "(a+b)**2 + (c+d)**2"),
    *("rm *.txt and cp a/*.py", "src/**/a and lib/**/b", "f(*args, **kwargs) and g(*more, **others)"),
    *(r"C:\Users\_me\.config", r"\d+\.\d+", r"\(x *y* z\), $\{1, *a*\}$ and 1 & 2 \\ 3"),
    *(r"\mathbf{a}_{1} + b_{2} \text{x}_ y", "$$\na\n- c\n$$"),
]
RENDERED = {
    "**$5** or **$10**, 是**重点**的 (*so*) _too_": ("strong, em", ["$5", "$10", "重点", "so", "too"]),
    "1. A\n   ```py\nif x:\n    y\n# z\n   ```\n2. B": ("pre, li + li", ["if x:\n    y\n# z", "B"]),
    "- ```\n  \tx\n  ```\n- B": ("pre, li + li", ["\tx", "B"]),
    "```\na\n    ```\nb\n```": ("pre", ["a\n    ```\nb"]),
    "So:\n\n    a *b* c\n\n    d\n\nEnd": ("pre", ["a *b* c\n\nd"]),
    "- a\n\t- b\n\t\t- c": ("ul ul ul", ["c"]),
    '(https://a.org/B_(c)). https://a.org，然后 "https://a.org","x" [`d`](https://a.org)': (
        "a",
        ["https://a.org/B_(c)", "https://a.org", "https://a.org", "d"],
    ),
}
HOSTILE = [
    *(MARKUP, "<script>alert(1)</script>", "[x](javascript:alert(1))", "[x](JaVaScRiPt:alert(1))"),
    *("[x](data:text/html,a)", "[x](//example.com)", "![x](javascript:alert(1))", "<a href=x>y</a>"),
]


@pytest.fixture
def driven(service, visit):
    """The page of a server whose engine is a mock, and that engine."""
    other, engine = copy(service), MockEngine()
    other.coordinator = SimpleNamespace(
        plan=service.model.plan,
        stats=service.coordinator.stats,
        failure=None,
        outage=None,
        experts=None,
        submit=engine.submit,
    )
    return visit(other), engine


def test_all_is_still_there_after_a_reload(page):
    expect(page.locator("#prompt")).to_be_focused()
    answer_with(page, {"reasoning_content": "Hm, *well*"}, {"content": "Hi"})
    say(page, "Hello")
    page.click("#settings summary")
    page.fill("#system", "Be brief.")
    page.fill("#temperature", "0")
    height = page.locator("#prompt").bounding_box()["height"]
    page.fill("#prompt", draft := "a\nb\nc\nd\ne")
    page.reload()
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator(".user, .reasoning em, .content")).to_have_text(["Hello", "well", "Hi"])
    expect(page.locator("#prompt")).to_have_value(draft)
    assert page.locator("#prompt").bounding_box()["height"] > 1.5 * height
    body = send(page, "More")
    assert [(each["role"], each["content"]) for each in body["messages"]] == [
        *(("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi"), ("user", "More"))
    ]
    assert body["temperature"] == 0
    expect(page.locator(".note").last).to_have_text(
        re.compile(r"^Cut off.*answer: 8 tokens, [\d.]+ tokens/s$")
    )


def another_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    other.fill("#key", KEY)
    other.press("#key", "Enter")
    return other


def test_two_tabs_lose_nothing_of_each_other(page):
    other = another_tab(page)
    say(page, "One")
    expect(other.locator(".note")).to_contain_text("tokens/s")
    page.click("#settings summary")
    page.fill("#system", "Be brief.")
    expect(other.locator("#system")).to_have_value("Be brief.")
    assert say(other, "Two")[:2] == ["Be brief.", "One"]
    expect(page.locator(".note").nth(1)).to_contain_text("tokens/s")
    page.fill("#prompt", "my draft")
    expect(other.locator("#prompt")).to_have_value("my draft")
    other.reload()
    page.close()
    other.reload()
    expect(other.locator(".user")).to_have_text(["One", "Two"])
    expect(other.locator("#prompt")).to_have_value("my draft")


def test_each_chat_that_was_put_aside_comes_back(page):
    for text in ("One", "Two"):
        assert say(page, text) == [text]
        page.click("#clear")
    say(page, "Three")
    for text in ("Two", "One", "Three"):
        page.click("#previous")
        expect(page.locator(".user")).to_have_text([text])
    assert say(page, "Go on")[::2] == ["Three", "Go on"]


def test_a_full_context_drops_the_oldest_turns_and_says_so(page):
    texts = [f"{word} " * 130 for word in ("one", "two", "three")]
    assert [say(page, text)[0] for text in texts] == [texts[0], texts[0], texts[1]]
    page.reload()
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#left-out")).to_contain_text("the oldest exchange")
    expect(page.locator(".left-out .user")).to_have_text(texts[0])
    say(page, too_long := "word " * 600)
    expect(page.locator("#problem")).to_contain_text("context")
    expect(page.locator("#prompt")).to_have_value(too_long)
    expect(page.locator(".user")).to_have_count(3)


def test_a_long_prompt_shows_progress_and_outlasts_a_stop_or_a_reload(driven):
    page, engine = driven
    send(page, "A long text")
    expect(page.locator(".note")).to_have_text("Waiting for the model")
    (job := engine.next_job()).on_progress(PromptProgress(1650, 0, 512, 5.0))
    expect(page.locator(".note")).to_have_text("Reading the prompt: 512 of 1,650 tokens")
    expect(another_tab(page).locator("#prompt")).to_have_value("")
    page.fill("#prompt", "word")
    page.click("#stop")
    expect(page.locator("#prompt")).to_have_value("A long text\n\nword")
    assert job.cancelled.wait(30)
    send(page, "Again")
    page.reload()
    expect(page.locator("#prompt")).to_have_value("Again")
    expect(page.locator(".user")).to_have_count(0)


def test_a_double_click_sends_and_an_answer_that_ends_early_is_marked(driven, service):
    page, engine = driven
    page.fill("#prompt", "Hello")
    page.dblclick("#send")
    page.keyboard.type("and then")
    expect(page.locator("#prompt")).to_have_value("and then")
    for end, note in ((lambda: page.click("#stop"), "Stopped."), (page.reload, "Unfinished.")):
        (token,) = service.model.tokenizer.encode("Yes")
        (job := engine.next_job()).answer([token], finish=None)
        job.send(Token(token, -1.0, [], None, 2.0))
        expect(page.locator(".content").last).to_have_text("YesYes")
        end()
        expect(page.locator(".note").last).to_have_text(note)
        expect(page.locator(".content").last).to_have_text("YesYes")
        send(page, "Go on")


def test_a_growing_answer_keeps_its_buttons_and_leaves_a_reader_in_place(driven, service):
    page, engine = driven
    send(page, "Hello")
    tokens = service.model.tokenizer.encode("1. A\n   ```\n   x\n   ```\n2. B" + "\n   b" * 60 + " end")
    (job := engine.next_job()).answer(tokens, finish=None)
    expect(page.locator(".content")).to_contain_text("end")
    button, log = page.query_selector(".copy"), page.locator("#messages")
    assert log.evaluate("log => { const was = log.scrollTop; log.scrollTop = 0; return was }") > 0
    job.send(Token(tokens[-1], -1.0, [], "length", 2.0))
    expect(page.locator(".note")).to_contain_text("Cut off")
    assert button.evaluate("button => button.isConnected") and log.evaluate("log => log.scrollTop") == 0


def test_a_server_that_is_down_gets_one_sentence_until_it_is_back(page):
    page.route("**/*", lambda route: route.abort())
    next_poll(page)
    for _ in range(2):
        say(page, "Hello")
    expect(page.locator(".error:visible")).to_have_text(["The server does not answer."])
    expect(page.locator("#state")).to_have_text("The server does not answer.")
    page.unroute_all()
    expect(page.locator(".error:visible")).to_have_count(0)
    expect(page.locator("#prompt")).to_have_value("Hello")


def test_a_key_that_no_header_can_hold_is_wrong(page):
    page.evaluate("sessionStorage.clear()")
    page.reload()
    page.fill("#key", "“ключ”")
    page.press("#key", "Enter")
    expect(page.locator("#state")).to_have_text("The key is wrong.")


def test_markdown_is_rendered_and_code_is_copied_as_it_is(page):
    answer_with(page, *({"content": MARKDOWN[at : at + 7]} for at in range(0, len(MARKDOWN), 7)))
    say(page, "Show")
    content, code = page.locator(".content"), "def f(x):\n    return x  # **not bold**"
    shown = {
        "h3": ["Steps"],
        "strong, em, p > code": ["bold", "stress", "a<b"],
        "a[href='https://example.com/a_(b)']": ["a link"],
        "ol[start='3'] > li pre": [code],
        "ol > li:nth-child(2) > ul > li, blockquote": ["inner", "quoted"],
        "th, td": ["a", "b", "1", "x | y"],
    }
    assert {place: content.locator(place).all_text_contents() for place in shown} == shown
    expect(content).to_contain_text("snake_case_name, 2 * 3 * 4")
    expect(page.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    expect(page.locator("pre")).to_have_css("white-space", "pre")
    page.context.grant_permissions(["clipboard-read"])
    page.click(".copy")
    assert page.evaluate("navigator.clipboard.readText()") == code


def test_formulas_paths_and_code_lose_no_character(page):
    answer_with(page, {"content": "\n\n".join(LITERAL)})
    say(page, "Show")
    assert page.locator(".content > *").all_text_contents() == LITERAL
    for text, (place, shown) in RENDERED.items():
        answer_with(page, {"content": text})
        say(page, "More")
        assert page.locator(".content").last.locator(place).all_text_contents() == shown, text


def test_no_text_is_read_as_html_or_followed(page):
    text = "\n".join(HOSTILE)
    answer_with(page, {"reasoning_content": text}, {"content": text}, error=MARKUP)
    say(page, MARKUP)
    expect(page.locator("#model, .user, #problem")).to_have_text([MARKUP] * 3)
    expect(page.locator(".reasoning p, .content p")).to_have_text([text] * 2)
    expect(page.locator("main :is(img, b, a, script)")).to_have_count(0)

    nested = [
        "> " * 5000,
        "- " * 5000 + "x",
        "*a " * 20_000,
        "[" * 20_000 + "$a" * 20_000 + "\\(" * 20_000,
        "![pixel](https://example.com/p.png)",
    ]
    answer_with(page, {"content": "\n\n".join(nested)})
    say(page, "More")
    expect(page.locator("main :is(img, a)")).to_have_text(["pixel"])
