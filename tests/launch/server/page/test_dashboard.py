import re
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from launch.benchmark.throughput import timed_run
from launch.frontend.options import GenerationOptions
from launch.output.plan_text import memories
from launch.server.page.status import status
from launch.server.service import Service
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from tests.support.emulator.machine import CLOCKED, emulated_gpus
from tests.support.hardware import GIB, host
from tests.support.page import next_poll, say

CONTRAST = """(text) => {
  const luminance = (colour) => {
    const linear = (c) => (c <= 10 ? c / 3294 : ((c / 255 + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = colour.match(/[\\d.]+/g).map(linear);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  let behind = text;
  while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
  const ratio = luminance(getComputedStyle(text).color) / luminance(getComputedStyle(behind).backgroundColor);
  return Math.max(ratio, 1 / ratio);
}"""
# A speed stands only until the next poll, which the browser's own clock may bring at any time.
HIGHEST_SHOWN = """(figure) => {
  const highest = { value: 0 };
  const note = () => (highest.value = Math.max(highest.value, Number(figure.textContent) || 0));
  new MutationObserver(note).observe(figure, { childList: true });
  return highest;
}"""


def test_a_chat_shows_in_the_plan_the_speed_and_the_heat_map(page):
    expect(page.locator(".stage")).to_have_count(2)
    expect(page.locator(".cells span")).to_have_count(4)
    expect(page.locator("#homes")).to_have_text("paged from SSD")
    expect(page.locator("#memory .bar span[title^='expert cache']")).to_have_count(1)
    expect(page.locator("#busy")).to_contain_text("stage 1 busy")
    fastest = page.locator("#decode").evaluate_handle(HIGHEST_SHOWN)
    say(page, "Hello")
    next_poll(page)
    page.wait_for_function("(fastest) => fastest.value > 0", arg=fastest)
    expect(page.locator("#hits")).to_contain_text("% hits")
    pixels = page.locator("#heat").evaluate("c => [...c.getContext('2d').getImageData(0, 0, 6, 4).data]")
    colours = {red > blue for red, _, blue, alpha in zip(*[iter(pixels)] * 4, strict=True) if alpha}
    assert colours == {True, False}  # some used experts are in memory, and some are not
    assert page.locator(".axis span").all_text_contents() == ["layer 0", "layer 3", "expert 0", "expert 5"]


def test_with_a_gpu_the_page_shows_vram_ram_and_disk_apart(service, page):
    """The GPU is simulated: the cache is told of its hits."""
    expect(page.locator("#places")).to_have_text("in RAMon disk")
    expect(page.locator("#sources")).to_be_hidden()
    say(page, "Hello")
    cache = service.coordinator.experts
    cache.entered_vram(1, 2)
    for _ in range(3 * (cache.stats().hits + cache.stats().misses)):
        cache.count_in_vram(np.int32([1]), np.int32([[0, 0, 1, 0, 0, 0]]), 1)
    next_poll(page)
    expect(page.locator("#sources")).to_have_text(re.compile(r"^VRAM hits75%RAM hits\d+%disk reads\d+%$"))
    expect(page.locator("#hits")).to_have_text("copies into VRAM: 1")
    red, green, blue, _ = page.locator("#heat").evaluate(
        "c => [...c.getContext('2d').getImageData(2, 1, 1, 1).data]"
    )
    assert green > max(red, blue)


def filled_shares(page):
    """Of each memory bar, as it is painted."""
    return page.locator("#memory .bar").evaluate_all(
        """(bars) => bars.map((bar) => [...bar.children]
          .filter((piece) => getComputedStyle(piece).backgroundColor !== "rgba(0, 0, 0, 0)")
          .reduce((sum, piece) => sum + piece.getBoundingClientRect().width, 0) / bar.clientWidth)"""
    )


def planned_shares(plan):
    return pytest.approx([sum(parts.values()) / limit for _, parts, limit in memories(plan)], abs=0.01)


def test_emulated_gpus_with_a_pool_and_a_draft_model_have_their_bars(start, visit, model_file, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in emulated_gpus(*[CLOCKED._replace(total_bytes=GIB, is_checked=False)] * 2).items():
        monkeypatch.setenv(name, value)
    service = start(devices="cuda:0,cuda:1", experts="pool", draft=str(model_file), ram=GIB, cache_ram=0)
    page, plan = visit(service), service.model.plan
    expect(page.locator("#memory")).to_have_text(
        re.compile(r"^cuda:0\d+ MiB of \d+ MiBcuda:1.*RAM.* of 1.0 GiB$")
    )
    assert plan.draft_bytes(0) > 0.015 * GIB and filled_shares(page) == planned_shares(plan)
    expect(page.locator("#parts")).to_contain_text("draft model")
    expect(page.get_by_role("heading", name="Memory")).to_contain_text("as planned")
    expect(page.locator("#homes")).to_have_text("in the CPU pool")
    expect(page.locator("#busy")).to_contain_text("pool busy")


def test_two_hosts_are_told_apart_and_fit_a_phone(service, visit):
    """The plan is for made-up hosts, and nothing runs on them."""
    hosts = [host(ram=GIB, name="desktop"), host(4 * GIB, ram=2 * GIB, name="a-workstation.example")]
    settings = Settings(devices="cpu,a-workstation/cuda:0", context=512)
    plan = make_plan(service.model.checkpoint, settings, hosts)
    other = Service(service.model, "m", GenerationOptions())
    other.coordinator = SimpleNamespace(
        plan=plan, stats=service.coordinator.stats, failure=None, outage=None, experts=None
    )
    page = visit(other)
    expect(page.locator(".stage")).to_have_text(
        [re.compile("^desktop/cpu: 0"), re.compile("^a-work.*/cuda:0: ")]
    )
    names = page.locator("#memory > span:not(.amount)")
    expect(names).to_have_text(["desktop/RAM", "a-workstation.example/cuda:0", "a-workstation.example/RAM"])
    assert filled_shares(page) == planned_shares(plan)

    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("aside").evaluate("(side) => side.scrollWidth") == 320
    boxes = [label.bounding_box() for label in page.locator("dt").all()]
    assert all(two["y"] > one["y"] or two["x"] - one["x"] - one["width"] >= 8 for one, two in pairwise(boxes))


def test_a_speed_is_the_work_over_its_own_time_however_many_polls_that_spans(service, page):
    now = status("m", service.coordinator)
    page.route("**/status", lambda route: route.fulfill(json=now))

    def poll(expected, busy, running=1, **gains):
        now.update(
            {name: now[name] + gain for name, gain in gains.items()},
            running=running,
            model=f"{now['model']}+",
        )
        now["busy_seconds"]["stage 0"] += gains.get("working_seconds", 0) / 2
        next_poll(page)
        expect(page.locator("#model")).to_have_text(now["model"])
        assert page.locator("#prefill, #decode").all_text_contents() == expected
        assert page.locator("#busy .amount").first.text_content() == busy

    poll(["0.0", "0"], "0%", running=0)
    poll(["…", "…"], "…")
    poll(["0.0", "89"], "50%", prompt_tokens=1602, prefill_seconds=18, working_seconds=18)
    poll(["0.0", "89"], "50%")
    poll(
        ["40.0", "96"],
        "50%",
        prompt_tokens=48,
        prefill_seconds=0.5,
        generated_tokens=10,
        decode_seconds=0.25,
        working_seconds=0.75,
    )
    poll(["0.0", "0"], "0%", running=0)


def test_the_servers_seconds_cover_its_work_and_nothing_else(service):
    before = service.coordinator.stats()
    run = timed_run(service.coordinator, 400, 4)
    after = service.coordinator.stats()
    prefill, decode, working = (
        getattr(after, f"{kind}_seconds") - getattr(before, f"{kind}_seconds")
        for kind in ("prefill", "decode", "working")
    )
    assert prefill + decode == pytest.approx(working) and decode > 0
    assert after.busy_seconds[0] - before.busy_seconds[0] < working < run.ended - run.submitted
    assert prefill < run.prompts_done - run.submitted


@pytest.mark.parametrize("is_suspended", [False, True])
def test_a_silent_server_greys_the_figures(page, is_suspended):
    held = []
    page.route("**/status", lambda route: held.append(route) if is_suspended else route.abort())
    with page.expect_request("**/status"):
        next_poll(page)
    page.clock.fast_forward(5000)
    expect(page.locator("#state")).to_have_text("The server does not answer.")
    expect(page.locator("#dashboard")).to_have_css("filter", "grayscale(1)")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#dashboard")).to_have_css("filter", "none")


def test_text_has_enough_contrast(page):
    say(page, "Hello")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        for place in ("#state", "#problem", ".user", ".note", "dt"):
            assert page.locator(place).first.evaluate(CONTRAST) >= 4.5, (scheme, place)
