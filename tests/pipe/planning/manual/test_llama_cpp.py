"""llama.cpp's placement flags, from the command line to a placement."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launch.cli.flags.settings import settings_from
from launch.cli.parser import parse_arguments
from pipe.errors import InputError
from pipe.models.registry import load_model
from pipe.planning.hardware.devices import Device
from pipe.planning.manual import patterns
from pipe.planning.manual.layers import ManualPlacement
from pipe.planning.manual.resolve import resolve_manual
from tests.support.models.llama4 import random_llama4


def resolve(model, flags, devices="cuda:0,cuda:1", free=(10, 10, 10)):
    manual = settings_from(parse_arguments(["plan", "model.gguf", *shlex.split(flags)])).manual
    listed = [Device(name) for name in devices.split(",")]
    return resolve_manual(model, manual, listed, free[: len(listed)])


def borders(found):
    return found.stages and " ".join(f"{device.name}={own[0]}-{own[-1]}" for device, own in found.stages)


# The output counts as a 49th layer, and the last ones are offloaded.
@pytest.mark.parametrize(
    ("flags", "stages", "host_experts"),
    [
        ("", None, None),
        ("-ngl auto -sm layer", None, None),
        ("-ngl -1", None, None),
        ("-ts 1,1", "cuda:0=0-24 cuda:1=25-47", None),
        ("--tensor-split 17/32", "cuda:0=0-16 cuda:1=17-47", None),
        ("-ts '0.75, 0.25,'", "cuda:0=0-36 cuda:1=37-47", None),
        ("-ts 0,1", "cuda:1=0-47", None),
        ("-ts 3", "cuda:0=0-47", None),
        ("-ngl 99", "cuda:0=0-24 cuda:1=25-47", []),
        ("--n-gpu-layers all -cmoe", "cuda:0=0-24 cuda:1=25-47", range(48)),
        ("-ngl 48", "cpu=0-0 cuda:0=1-24 cuda:1=25-47", [0]),
        ("--gpu-layers 10 -ts 1,4", "cpu=0-38 cuda:0=39-40 cuda:1=41-47", range(39)),
        ("-ngl 0", "cpu=0-47", range(48)),
        ("-sm none", "cuda:0=0-47", None),
        ("--split-mode none --main-gpu 1 -ngl 9", "cpu=0-39 cuda:1=40-47", range(40)),
        ("-sm none -mg -1", "cpu=0-47", range(48)),
        ("--cpu-moe", None, range(48)),
        ("--n-cpu-moe 11", None, range(11)),
        ("-ncmoe 0", None, []),
        ("-ncmoe 1000000000000", None, range(48)),
        ("-ot exps=CPU", None, range(48)),
        (r"-ot 'blk\.\d{2,3}\.ffn_.*_exps=cpu,token_embd=CPU' -ncmoe 1", None, [0, *range(10, 48)]),
        (r"-ot 'blk\.[0-3]\..*exps=CUDA0' --cpu-moe", "cuda:0=0-24 cuda:1=25-47", range(4, 48)),
        (r"--override-tensor 'blk\.2[0-4]\.=CUDA1'", "cuda:0=0-19 cuda:1=20-47", []),
        (r"-ot 'blk\.[0-2]\.=CPU'", "cpu=0-2 cuda:0=3-24 cuda:1=25-47", range(3)),
    ],
)
def test_flags_place_layers_as_in_llama_cpp(scout, flags, stages, host_experts):
    found = resolve(scout, flags)
    assert borders(found) == stages
    assert found.host_experts == (None if host_experts is None else frozenset(host_experts))
    assert not found.warnings


@pytest.mark.parametrize(
    "words", ["-fa model.gguf", "model.gguf -fa", "-fa auto model.gguf", "-fa -c 5 model.gguf"]
)
def test_the_value_of_flash_attention_is_optional(words):
    arguments = parse_arguments(["plan", *words.split()])
    assert (arguments.model, len(settings_from(arguments).manual.notes)) == ("model.gguf", 1)


def test_without_a_split_the_gpus_share_by_free_memory(scout):
    assert borders(resolve(scout, "-ngl 99", free=(30, 10))) == "cuda:0=0-36 cuda:1=37-47"


def test_the_first_n_layers_include_those_without_experts(tmp_path):
    maverick = load_model(random_llama4(tmp_path / "model.gguf", layers=6, step=2))
    assert resolve(maverick, "--n-cpu-moe 4").host_experts == {1, 3}


def test_a_split_divides_cpu_stages_too(scout):
    assert borders(resolve(scout, "-ts 17,32", "cpu,cpu")) == "cpu=0-16 cpu=17-47"


def test_a_command_line_for_gpus_runs_without_any(scout):
    found = resolve(scout, "-ngl 99 -ts 18,17 --cpu-moe", "cpu")
    assert found == ManualPlacement(
        warnings=tuple(f"{flag} changes nothing: no GPU is in use" for flag in ("-ngl", "-ts"))
    )


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("-fa on", "-fa changes nothing"),
        ("--flash-attn off", "-fa changes nothing"),
        ("--jinja", "--jinja changes nothing"),
        ("--no-mmap", "--no-mmap changes nothing"),
        ("-mg 1", "without -sm none"),
        ("-sm none -ts 1,1", "with -sm none"),
        ("-ts 1,1,1", "3 shares for 2"),
        ("-ngl 1", "on cpu; llama.cpp would put it alone on cuda:0"),
        ("-ot typo=CPU", "'typo=CPU' changes nothing"),
        ("--cpu-moe -ot exps=CUDA0", "'exps=CUDA0' changes nothing"),
        ("-ot token_embd=CUDA0", "embeddings stay on the host"),
    ],
)
def test_what_has_no_effect_is_named(scout, flags, warning):
    (only,) = resolve(scout, flags).warnings
    assert warning in only


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-sm row", "a stage holds whole layers"),
        ("-sm tensor", "a stage holds whole layers"),
        ("-sm diagonal", "layer or none"),
        ("-sm none -mg 2", "there are 2 GPU"),
        ("-ts 0,0", "share of zero"),
        ("-ts 0,0,1", "share of zero"),
        ("-ts 1e-60,0", "share of zero"),
        ("-ts 1,-1", "from 0 up"),
        ("-ts nan,1", "from 0 up"),
        ("-ts ''", "from 0 up"),
        ("-ts " + "1," * 65, "the limit is 64"),
        ("-ngl many", "whole number, all or auto"),
        ("-ncmoe -1", "0 or more"),
        ("-ncmoe few", "not a whole number"),
        ("-ot exps", "PATTERN=DEVICE"),
        ("-ot exps=CUDA2", "CPU, CUDA0, CUDA1"),
        ("-ot '(exps=CPU'", "not a regular expression"),
        ("-ot '(?R)=CPU'", "not a regular expression"),
        ("-ot '(a{9999}){9999}=CPU'", "multiply to more than"),
        (f"-ot {'a' * 5000}=CPU", "the limit is 4,096"),
        ("-ot attn_q=CPU", "blk.0.attn_q.weight on cpu, apart from .* whole layers"),
        ("-ot 'ffn_(up|down)_exps=CPU'", "apart from blk.0.ffn_gate_exps.*match all of them"),
        ("-ot exps=CUDA1", "experts of layer 0 on cuda:1, but the layer is on cuda:0"),
        (r"-ot 'blk\.5\.=CUDA1'", "layers 0-4, 6-24 on cuda:0, but .* one unbroken range"),
        ("-ot ^output=CPU", "the output runs with the last layer"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals_give_the_reason(scout, flags, cause):
    with pytest.raises(InputError, match=cause):
        resolve(scout, flags)


def test_a_runaway_pattern_is_stopped(scout, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.1)
    with pytest.raises(InputError, match="matching took more than"):
        resolve(scout, r"-ot '^(.|.|..)*(.|.|..)*\1\2[!?]=CPU'")


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.integers(0, 50), min_size=3, max_size=3).filter(any), st.integers(0, 60))
def test_every_layer_is_owned_once_and_gpus_hold_the_last(scout, shares, offloaded):
    flags = f"-ts {','.join(map(str, shares))} -ngl {offloaded}"
    stages = resolve(scout, flags, "cuda:0,cuda:1,cuda:2").stages
    assert [layer for _, own in stages for layer in own] == list(range(48))
    on_gpus = [layer for device, own in stages if device.name != "cpu" for layer in own]
    assert on_gpus == list(range(max(49 - offloaded, 0), 48))
