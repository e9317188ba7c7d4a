"""A failure in an actor reaches the caller as a plain error."""

from dataclasses import replace

import pytest

from actors.caller.runtime import run_on_ray
from pipe.engine.local import run_locally
from pipe.errors import InputError, PipelineError

# Calls `on_step(name, stage's index)` in an actor as its Stage starts to load, or to serve.
STEPS = """
import os, sys, threading, time

def die_once_heard():
    deadline = time.monotonic() + 120
    while not os.path.exists(os.environ["HEARD"]) and time.monotonic() < deadline:
        time.sleep(0.05)
    os.kill(os.getpid(), 9)

def trace(frame, event, argument):
    if frame.f_code.co_qualname == "Stage.__init__":
        on_step("load", frame.f_locals["index"])
    elif frame.f_code.co_qualname == "LinkedStage.serve":
        on_step("serve", frame.f_locals["self"]._index)

if "default_worker" in " ".join(sys.orig_argv):
    sys.settrace(trace)
    threading.settrace(trace)
"""

DIES_WHILE_ANOTHER_LOADS = """
def on_step(step, index):
    print(f"stage {index} is busy", file=sys.stderr)
    if index == 0:
        time.sleep(3600)
    die_once_heard()
"""

DIES_BEFORE_LINKING = """
def on_step(step, index):
    if step == "serve":
        print("a warning after loading", file=sys.stderr)
        die_once_heard()
"""


@pytest.fixture
def listen_for(tmp_path, monkeypatch):
    """Makes a file once the words have been shown to the user."""

    def listen(words):
        shown, heard = [], tmp_path / "heard"

        def show(text):
            shown.append(text)
            if words in "".join(shown):
                heard.touch()

        monkeypatch.setenv("HEARD", str(heard))
        monkeypatch.setattr("actors.caller.runtime._show", show)
        return heard

    return listen


def error_of(runtime, plan):
    with pytest.raises((InputError, PipelineError)) as caught, runtime(plan):
        pass
    return type(caught.value), str(caught.value)


def test_a_bad_file_gives_the_same_error_as_in_process(plan_for, tree, tmp_path):
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    plan = plan_for(1)
    plan = replace(plan, hosts=(replace(plan.home, model=str(tmp_path / "page.gguf")),))
    assert error_of(run_on_ray, plan) == (InputError, error_of(run_locally, plan)[1])


def test_a_death_is_seen_while_another_stage_still_loads(plan_for, tree, in_every_python, listen_for):
    plan, heard = plan_for(2), listen_for("stage 1 is busy\n")
    in_every_python(STEPS + DIES_WHILE_ANOTHER_LOADS)
    assert error_of(run_on_ray, plan) == (PipelineError, f"{plan.stage_name(1)} died")
    assert heard.exists()


def test_a_warning_and_a_death_after_loading_are_both_told(plan_for, tree, in_every_python, listen_for):
    plan, heard = plan_for(1), listen_for("a warning after loading\n")
    in_every_python(STEPS + DIES_BEFORE_LINKING)
    assert error_of(run_on_ray, plan) == (PipelineError, f"{plan.stage_name(0)} died")
    assert heard.exists()
