"""What the tests of the page share."""

import json

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;"
KEY = "the-key"


def send(page, text):
    """Returns the body of the request."""
    page.fill("#prompt", text)
    with page.expect_request("**/chat/completions") as sent:
        page.press("#prompt", "Enter")
    return sent.value.post_data_json


def say(page, text):
    """Returns the texts that were sent, once the answer has ended."""
    body = send(page, text)
    expect(page.locator("#send")).to_be_visible()
    return [message["content"] for message in body["messages"]]


def answer_with(page, *deltas, error=None):
    """The next answer is this one, and not the server's."""
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    events.append({"error": {"message": error}} if error else {"choices": [{"finish_reason": "stop"}]})
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=stream), times=1)


def next_poll(page):
    page.clock.fast_forward(1000)
