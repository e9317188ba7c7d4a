"""The page in a real browser, served from a random MoE with SmolLM2's vocabulary."""

import shutil
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect, sync_playwright

from launch.frontend.options import GenerationOptions
from launch.frontend.processor import Processor
from launch.frontend.startup import run_plan
from launch.server.auth import Access
from launch.server.service import Service
from pipe.formats.gguf.reader import open_gguf
from pipe.settings import Settings
from tests.support.models.random_weights import random_moe
from tests.support.page import KEY, MARKUP
from tests.support.serving import served

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def model_file(smol, tmp_path_factory):
    metadata = open_gguf(smol).metadata
    vocabulary = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    path = tmp_path_factory.mktemp("page") / "random.gguf"
    random_moe(path, vocab=len(metadata["tokenizer.ggml.tokens"]), other_keys=vocabulary)
    return path


@pytest.fixture(scope="module")
def start(model_file):
    """Returns the service of a running model, which lasts as long as the file's tests."""

    def start(**settings):
        model = Processor(model_file, Settings(runtime="local", context=512, **settings))
        service = Service(
            running.enter_context(closing(model)), MARKUP, GenerationOptions(max_tokens=8, ignore_eos=True)
        )
        service.coordinator = running.enter_context(run_plan(model.plan))
        return service

    with ExitStack() as running:
        yield start


@pytest.fixture(scope="module")
def service(start):
    return start(devices="cpu,cpu", expert_cache=400 << 10)


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=BROWSER, args=[only_loopback])


@pytest.fixture
def visit(browser):
    """Opens a service's page with its key. No script may fail, and nothing may be fetched from elsewhere."""
    faults, urls, homes = [], [], []

    def visit(service):
        homes.append(f"http://127.0.0.1:{held.enter_context(served(service, Access(keys=(KEY,)))).port}/")
        page = held.enter_context(closing(browser.new_context())).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        page.clock.install()  # so that a test need not wait for the next poll
        page.goto(homes[-1])
        expect(page.locator("#state")).to_have_text("The server needs an API key.")
        expect(page.locator(".stage")).to_have_count(0)
        page.fill("#key", KEY)
        page.press("#key", "Enter")
        page.clock.fast_forward(1000)
        expect(page.locator("#state")).to_have_text("ready")
        return page

    with ExitStack() as held:
        yield visit
    assert not faults
    assert all(url.startswith(tuple(homes)) for url in urls)


@pytest.fixture
def page(visit, service):
    return visit(service)
