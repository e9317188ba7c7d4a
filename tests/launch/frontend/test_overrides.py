"""--override-kv and the RoPE flags, from the command line to the tokenizer, the stages and saved plans."""

import json
import pickle

import pytest

from actors.caller import replanning
from launch.frontend.planning import plan_model
from launch.frontend.processor import Processor
from pipe.engine.local import run_locally
from pipe.errors import InputError
from pipe.settings import Settings
from pipe.settings.overrides import parse_overrides
from pipe.settings.sampling import SamplingParams
from pipe.worker.loading import open_planned
from tests.support.hardware import host
from tests.support.models.random_weights import random_moe
from tests.support.models.tiny import write_tiny
from tests.support.pipelines import PROMPT, answer

YARN = ("--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 512)
ONE_EXPERT = "llama.expert_used_count=int:1"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """It uses two experts, and is trained for 1,024 tokens."""
    return random_moe(tmp_path_factory.mktemp("moe") / "model.gguf", layers=2).path


def test_the_syntax_is_that_of_llama_cpp(caplog):
    rows = ['a=int:-3,b=float:1e-2,"c=str:x,""y""",d=bool:false', 'e=str:say "a=b:c"\n', "f=str:", "a=int:4"]
    expected = {"a": -3, "b": 0.01, "c": 'x,"y"', "d": False, "e": 'say "a=b:c"\n', "f": ""}
    assert repr(dict(parse_overrides(rows))) == repr(expected)
    assert "sets a twice" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        *((row, "KEY=TYPE:VALUE") for row in ("", "a", "a=3", "=int:3", "a=u32:3", "a=str:x,y")),
        ("a=int:1.5", "whole number"),
        ("a=int:" + "9" * 19, "whole number"),
        ("a=float:nan", "finite number"),
        ("a=bool:1", "true or false"),
        ("a=str:\udcff", "not valid text"),
        pytest.param("a=str:" + "x" * 70_000, "at most 65,536", id="long"),
    ],
)
def test_bad_syntax(row, cause):
    with pytest.raises(InputError, match=f"--override-kv.*{cause}"):
        parse_overrides([row])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--override-kv", "llama.expert_used_cuont=int:1"], "Did you mean llama.expert_used_count?"),
        (["--override-kv", "qwen3moe.expert_used_count=int:1"], "Did you mean llama.expert_used_count?"),
        (["--override-kv", "colour=str:red"], "no key 'colour'"),
        (["--override-kv", "llama.expert_used_count=str:1"], "has the type int"),
        (["--override-kv", "llama.expert_used_count=int:7"], "outside 1 to 6 (with --override-kv"),
        (["--rope-scale", 0], "--rope-scale must be"),
        (["--rope-scale", 4, "--rope-freq-scale", 0.5], "means --rope-freq-scale 0.25"),
        (["--yarn-orig-ctx", -1], "--yarn-orig-ctx must be"),
    ],
)
def test_refusals(pipe, moe, flags, cause):
    outcome = pipe("plan", moe, *flags)
    assert outcome.status and cause in outcome.err


@pytest.mark.parametrize(
    "flags", [("--override-kv", "tokenizer.ggml.add_eos_token=bool:false"), ("--yarn-orig-ctx", 512)]
)
def test_a_flag_without_effect_is_named(pipe, tiny, flags):
    outcome = pipe("plan", tiny, *flags)
    assert outcome.status == 0 and "changes nothing" in outcome.err


def test_the_stages_compute_as_if_the_file_said_so(moe, tmp_path):
    def logprobs(path, **settings):
        plan = plan_model(path, Settings.from_keywords(devices="cpu,cpu", runtime="local", **settings))[1]
        with run_locally(pickle.loads(pickle.dumps(plan))) as coordinator:  # all that an actor gets
            return answer(
                coordinator, prompt=PROMPT, max_tokens=2, sampling=SamplingParams(temperature=0), logprobs=3
            )

    changed = {"expert_used_count": 1, "rope.freq_base": 500.0}
    written = random_moe(tmp_path / "model.gguf", layers=2, metadata=changed).path
    overridden = logprobs(moe, override_kv=[ONE_EXPERT, "llama.rope.freq_base=int:500"])
    assert overridden == logprobs(written) != logprobs(moe)


def test_the_tokenizer_the_template_and_the_sampling_defaults_see_them(tiny, caplog):
    rows = [
        "tokenizer.ggml.eot_token_id=int:70,general.sampling.temp=float:0.25",
        "tokenizer.chat_template=str:[{{ messages[0].content }}]",
    ]
    model = Processor(tiny, Settings.from_keywords(override_kv=rows))
    assert 70 in model.tokenizer.stop_tokens
    assert model.sampling.temperature == 0.25
    assert model.template.render([{"role": "user", "content": "Hi"}]) == "[Hi]"
    assert "--override-kv" not in caplog.text
    model.close()


def test_yarn_lengthens_the_trained_context(pipe, moe):
    stretched = json.loads(pipe("plan", moe, "--json", "-c", 0, *YARN).out)
    assert stretched["context"] == 2048
    assert stretched["rope"] == {
        "freq_base": None,
        "freq_scale": 0.25,
        "scaling": "yarn",
        "original_context": 512,
    }
    assert "trained length" not in pipe("plan", moe, "-c", 2048, *YARN).err
    assert "trained length of 2" in pipe("plan", moe, "-c", 4096, *YARN).err


def test_a_saved_plan_keeps_them_and_flags_change_them_one_by_one(pipe, moe, tmp_path):
    path, base = tmp_path / "plan.json", "llama.rope.freq_base"
    assert (
        pipe("plan", moe, "--save", path, *YARN, "--override-kv", f"{ONE_EXPERT},{base}=float:500").status
        == 0
    )
    checkpoint, plan = plan_model(
        None, Settings.from_keywords(plan=path, rope_scale=2, override_kv=f"{base}=float:900")
    )
    assert (plan.rope.scaling, plan.rope.freq_scale, plan.rope.original_context) == ("yarn", 0.5, 512)
    assert plan.to_json()["override_kv"] == {"llama.expert_used_count": 1, base: 900.0}
    assert checkpoint.metadata["llama.expert_used_count"] == open_planned(plan).mlp.used == 1


def test_a_plan_without_them_has_no_field_for_them(pipe, moe, tmp_path):
    pipe("plan", moe, "--save", path := tmp_path / "plan.json")
    saved = json.loads(path.read_text())
    assert "override_kv" not in saved and list(saved["rope"]) == ["freq_base", "freq_scale", "scaling"]
    assert plan_model(None, Settings.from_keywords(plan=path))[1].overrides == ()


def test_the_plan_after_a_breakdown_has_them(moe, monkeypatch):
    monkeypatch.setattr(replanning, "_this_host", lambda plan: host())
    settings = Settings.from_keywords(override_kv=f"{ONE_EXPERT},llama.context_length=int:4096", context=4096)
    plan = plan_model(moe, settings)[1]
    fresh = replanning.Replanner(None, plan).after_failure(plan, True, 0, True)
    assert not any("trained length" in warning for warning in fresh.warnings)
    assert open_planned(fresh).mlp.used == 1
