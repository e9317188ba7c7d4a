import json
import subprocess
import sys

import pytest

from pipe.settings import Settings
from tests.support.hardware import GIB, MIB, header_of

GPUS = ["--devices", "cuda:0=10GiB,cuda:1=10GiB"]


@pytest.fixture(scope="module")
def scout(tmp_path_factory):
    """It is trained for a short context, which spares the search for the longest."""
    path = header_of("scout", tmp_path_factory.mktemp("scout")).path
    with path.open("r+b") as file:
        file.seek(file.read(1 << 16).index(key := b"llama4.context_length") + len(key) + 4)
        file.write((8192).to_bytes(4, "little"))
    return path


def test_a_plan_for_absent_hardware_has_bars_and_a_labelled_estimate(pipe, scout):
    outcome = pipe("plan", scout, *GPUS, "--ram", "64GiB", "-c", 8192)
    assert outcome.status == 0, outcome.err
    assert [line.split()[0] for line in outcome.out.splitlines() if "] " in line] == [
        "cuda:0",
        "cuda:1",
        "RAM",
    ]
    assert "not measured" in outcome.out
    assert "imagines cuda:0, cuda:1" in outcome.err


def test_a_plan_that_does_not_fit_is_printed_and_not_saved(pipe, scout, tmp_path):
    outcome = pipe("plan", scout, *GPUS, "--ram", "1GiB", "--json", "--save", tmp_path / "plan.json")
    assert (outcome.status, json.loads(outcome.out)["fits"], list(tmp_path.iterdir())) == (2, False, [])
    assert "short. The smallest budget that works is --ram" in outcome.err


def test_rules_are_shown_beside_the_automatic_plan(pipe, scout, tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text(
        "- match: {name: '.*'}\n  replace: {class: default, kwargs: {generate_device: 'cuda:0'}}"
    )
    outcome = pipe("plan", scout, *GPUS, "--ram", "64GiB", "--rules", rules, "--json")
    plan = json.loads(outcome.out)
    assert (outcome.status, plan["fits"], plan["automatic"]["fits"]) == (2, False, True)
    assert "without the flags that place it by hand" in outcome.err


def test_a_pasted_server_command_line_can_be_planned(pipe, scout):
    pasted = "-ngl 99 -ot exps=CPU -fa --no-mmap --jinja --temp 0.6 --top-k -1 --port 8081 --metrics"
    outcome = pipe("plan", "-m", scout, *pasted.split(), "-dev", "CUDA0=12G", "--ram", "64G", "--json")
    plan = json.loads(outcome.out)
    assert ([stage["device"] for stage in plan["stages"]], set(plan["experts"])) == (["cuda:0"], {"pool"})


def test_a_saved_plan_runs(pipe, smol, tmp_path):
    flags = ["--devices", "cpu,cpu", "--runtime", "local", "-c", 300, "-b", 64]
    assert pipe("plan", smol, *flags, "--save", tmp_path / "plan.json").status == 0
    outcome = pipe("run", "--plan", tmp_path / "plan.json", "-p", "Hi", "-n", 2)
    assert outcome.status == 0, outcome.err
    assert "context 300, shared by up to 16 sequences, micro-batches of 64, local" in outcome.err
    assert "stage 1 (cpu" in outcome.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--devices", "cuda:0=0GiB"], "no free memory"),
        (["--devices", "cuda:0=ten"], "'ten' is not a size"),
        (["--devices", "cuda:0=-1GiB"], "'-1GiB' is not a size"),
        (["--devices", "elsewhere/cpu"], "there is no cluster"),
        (["--fit-target", "1,,2"], "--fit-target: '' is not a size"),
        (["-ctk", "q3_0"], "-ctk must be one of f16, q8_0"),
        (["--plan", ""], "--plan needs the name of a file"),
    ],
)
def test_bad_flags(pipe, scout, flags, cause):
    outcome = pipe("plan", scout, *flags)
    assert outcome.status == 2
    assert cause in outcome.err


def test_keywords_read_as_their_flags_do():
    settings = Settings.from_keywords(ram="9.5gib", expert_cache=MIB, fit_target="1024, 2 GB", threads=-1)
    assert (settings.ram, settings.expert_cache, settings.threads) == (9.5 * GIB, MIB, None)
    assert settings.fit_target == (GIB, 2 * GIB)
    assert Settings.from_keywords(ram=".5G").ram == 512 * MIB
    with pytest.raises(TypeError, match="no setting 'imagine'"):
        Settings.from_keywords(imagine=True)


def test_mlock_either_locks_or_says_why_not():
    script = (
        "from pipe.worker.loading import lock_memory; lock_memory(); later = bytes(range(256)) * 100_000;"
        "print(open('/proc/self/status').read().split('VmLck:')[1].split()[0])"
    )
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (int(child.stdout) > 25_000) != ("--mlock has no effect" in child.stderr)
