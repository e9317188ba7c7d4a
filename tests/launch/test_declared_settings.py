"""A setting is declared once. Each test runs a copy of pipe.settings that has one more field."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipe.settings

STORED = Path(__file__).parents[1] / "stored"
MODEL = STORED / "tiny-moe.gguf"
FIELD = """
    lanes: int = setting(
        MEMORY, "-la --lanes N", "reads at once", default=2, parse=int, allowed=whole_numbers(1, 8),
        env="LANES", saved=True,
    )
"""
PRELUDE = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("pipe.settings", sys.argv.pop(1))
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
import launch
from launch.cli.main import main
"""


@pytest.fixture
def run(tmp_path):
    copy = shutil.copytree(Path(pipe.settings.__file__).parent, tmp_path / "settings") / "__init__.py"
    copy.write_text(copy.read_text().replace("    imagine: bool", FIELD + "    imagine: bool"))

    def run(script, *words, **variables):
        command = [sys.executable, "-c", PRELUDE + script, copy, *words]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)

    return run


def test_the_command_line_has_the_flag_and_checks_it(run):
    help_text = run("main()", "run", "--help").stdout
    assert "--lanes N reads at once" in " ".join(help_text.partition("memory and paging:")[2].split())
    refusal = "-la must be a whole number from 1 to 8, not 9"
    assert refusal in run("main()", "plan", MODEL, "--lanes", "9").stderr
    assert refusal in run("main()", "plan", MODEL, LLAMA_ARG_LANES="9").stderr


def test_start_has_the_keyword_and_checks_it(run):
    script = """
with launch.start(sys.argv[1], devices="cpu", runtime="local", lanes=5) as pipeline:
    print(pipeline.plan.settings.lanes)
launch.start(sys.argv[1], lanes=0)
"""
    result = run(script, MODEL)
    assert result.stdout == "5\n"
    assert "InputError: -la must be a whole number from 1 to 8, not 0" in result.stderr


def test_a_saved_plan_holds_the_setting_and_may_lack_it(run, tmp_path):
    script = """
from launch.frontend.planning import plan_model
from pipe.settings import Settings
model, given, plain = sys.argv[1:]
for path, flags in ((given, ["--lanes", "5"]), (plain, [])):
    assert main(["plan", model, "--devices", "cpu", "--save", path, *flags]) == 0
asked = ({"plan": given}, {"plan": given, "lanes": 2}, {"plan": plain})
print([plan_model(model, Settings.from_keywords(**each))[1].settings.lanes for each in asked])
"""
    result = run(script, MODEL, tmp_path / "given.json", tmp_path / "plain.json")
    assert result.stdout.endswith("[5, 2, 2]\n"), result.stderr
    plain, released = (
        json.loads(path.read_text()) for path in (tmp_path / "plain.json", STORED / "plan.json")
    )
    assert list(plain["settings"]) == list(released["settings"])


def test_help_imports_nothing_slow(run):
    script = "try: main()\nfinally: print({'numpy', 'pydantic', 'torch'} & sys.modules.keys())"
    assert run(script, "launch", "--help").stdout.endswith("\nset()\n")
