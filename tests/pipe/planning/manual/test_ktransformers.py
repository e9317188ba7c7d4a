"""KTransformers rule files, clean and as they come out of a web page."""

import json
import re
import sys

import pytest
import yaml

from pipe.errors import InputError
from pipe.models.registry import load_model
from pipe.planning.hardware.devices import Device
from pipe.planning.manual import patterns
from pipe.planning.manual.resolve import resolve_manual
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.settings.manual import Manual
from pipe.settings.sampling import SamplingParams
from tests.support.pipelines import PROMPT, answer, start

EARLY, LATE = r"^model\.layers\.(\d|1[0-6])\.", r"^model\.layers\.(1[7-9]|[2-9]\d)\."
CLASSES = "ktransformers.models.modeling_llama4."


def rule(name, device=None, *, of_class=None, recursive=True, **kwargs):
    lines = ["- match:", *([f"    name: {json.dumps(name)}"] if name else [])]
    lines += [f"    class: {of_class}"] if of_class else []
    lines += ["  replace:", "    class: operators.Wrapper", "    kwargs:"]
    for key, value in (({"generate_device": device} if device else {}) | kwargs).items():
        nested = "".join(f"\n        {k}: {v}" for k, v in value.items()) if isinstance(value, dict) else ""
        lines.append(f"      {key}:{nested or ' ' + json.dumps(value)}")
    return "\n".join(lines + ([] if recursive else ["  recursive: False"])) + "\n\n"


SOUND = "".join(
    [
        rule("^model$", transfer_map={17: "cuda:1"}, per_layer_prefill_intput_threshold=0),
        rule(r"\.experts$", "cpu", recursive=False),
        rule(EARLY + r"(?!.*absent).*$", "cuda:0", of_class="torch.nn.Linear"),
        rule(LATE + r"(?!.*absent).*$", "cuda:1", of_class="torch.nn.Linear"),
        rule(EARLY, "cuda:0"),
        rule(rf"{LATE}|^model\.norm|^lm_head", "cuda:1"),
        rule("embed_tokens", "cpu"),
    ]
)
ROOMS = (16, 32)  # about as 17 layers are to 31 and the head


def pasted(text):
    text = re.sub(r"(?m)^ +", "  ", text).replace("- match", "\u2022 match").replace("\\\\", "\\")
    return (
        "Out of memory with two GPUs\nPlease look: what is wrong?\n\n" + text.replace("*", "") + "Thanks!\n"
    )


def by_hand():
    """As people write them: a rule for each class and side, slips of device, and no rule for the rest."""
    text = rule(None, "cuda:0", of_class=CLASSES + "Llama4TextRotaryEmbedding") + rule("^lm_head", "cuda:0")
    for layers, gpu in ((EARLY, "cuda:0"), (r"^model\.layers\.(1[7-9]|[2-9]\d|\d{3,})\.", "cuda:1")):
        text += rule(layers + r"(?!.*absent).*$", gpu, of_class="torch.nn.Linear", prefill_device=gpu)
        text += rule(layers + "feed_forward$", gpu, of_class=CLASSES + "Llama4TextMoe")
        text += rule(
            layers + r"feed_forward\.experts$", "cpu", recursive=False, prefill_device=gpu, out_device=gpu
        ).replace("      out_device", "      prefill_op: None\n      out_device")
        text += rule(layers + "self_attn$", gpu)
        text += "".join(
            rule(layers, gpu, of_class=f"{CLASSES}Llama4Text{name}") for name in ("RMSNorm", "MLP")
        )
    return text + rule("^model$", transfer_map={17: "cuda:1"}) + rule("^model.embed", "cpu")


@pytest.fixture
def place(scout, tmp_path):
    def place(text, devices="cuda:0,cuda:1", free=ROOMS, model=scout, **flags):
        path = tmp_path / "rules.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return resolve_manual(
            model, Manual(rules=path, **flags), [Device(name) for name in devices.split(",")], free
        )

    return place


def borders(found):
    return [(device.name, own[0], own[-1]) for device, own in found.stages]


def test_sound_rules_give_their_split_and_no_warning(place):
    found = place(SOUND)
    assert borders(found) == [("cuda:0", 0, 16), ("cuda:1", 17, 47)]
    assert (found.host_experts, found.warnings) == (frozenset(range(48)), ())


@pytest.mark.parametrize(
    "saved",
    [
        SOUND.replace("\n", "\r\n").encode("utf-8-sig"),
        SOUND.encode("utf-16"),
        "# Two GPUs \u2014 \u201cScout\u201d\n---\n" + SOUND.replace("match:", "match:  # which") + "...\n",
        json.dumps(yaml.safe_load(SOUND)).replace('"17"', "17"),
        yaml.safe_dump(yaml.safe_load(SOUND), indent=4),
        SOUND.replace(
            'kwargs:\n      generate_device: "cuda:0"', "kwargs: &first {generate_device: cuda}", 1
        ).replace('generate_device: "cuda:0"', "<<: *first"),
    ],
    ids=["windows", "utf-16", "comments", "flow", "dumped", "aliases"],
)
def test_other_spellings_read_the_same(place, saved):
    assert place(saved) == place(SOUND)


@pytest.mark.parametrize(
    ("damaged", "repairs"),
    [
        (
            pasted(SOUND),
            [
                "backslashes",
                "text around",
                "dashes",
                "indentation",
                "rule 3 .*asterisks",
                "rule 4 .*asterisks",
            ],
        ),
        (
            pasted(SOUND).replace("  class", "   class"),
            ["backslashes", "text around", "dashes", "indentation", "rule 3", "rule 4"],
        ),
        (re.sub(r"(?m)^[ -]+", "", SOUND), ["dashes", "indentation"]),
        (SOUND.replace("- match", "* match"), ["dashes"]),
        (f"```yaml\n{SOUND}```\n", ["text around"]),
        (re.sub('"(.*)"', "\u201c\\1\u201d", SOUND).replace("  ", "\u00a0 "), ["typographic"]),
        (SOUND.replace("    ", "\t"), ["tabs"]),
    ],
    ids=["pasted", "uneven", "bare", "stars", "fenced", "word", "tabs"],
)
def test_damage_is_repaired_and_reported(place, damaged, repairs):
    found, sound = place(damaged), place(SOUND)
    assert (found.stages, found.host_experts) == (sound.stages, sound.host_experts)
    for warning, repair in zip(found.warnings, repairs, strict=True):
        assert re.match(f"repaired .*{repair}", warning)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (rule("mlp.experts", "cpu") + SOUND, "rule 1 matches nothing: the model has no module named"),
        (rule(None, of_class="x.DeepseekV3MoE") + SOUND, "rule 1 matches nothing: a llama4 model has no"),
        (rule("experts", of_class="torch.nn.Linear") + SOUND, "rule 1 matches nothing: .* of its class"),
        (SOUND + rule("q_proj", "cuda:1"), "rule 8 matches nothing: other rules take"),
        (rule("lm_head", "cuda:0") + SOUND, "rule 1 puts lm_head on cuda:0; .* last layer, on cuda:1"),
        (
            rule("embed", "cuda:0") + SOUND[: SOUND.rindex("- match")],
            "rule 1 puts .*embeddings stay on the host",
        ),
        (
            rule(None, "cuda:0", of_class=CLASSES + "Llama4TextRotaryEmbedding") + SOUND,
            "rule 1 puts self_attn.rotary_emb of layers 17-47 on cuda:0",
        ),
        (
            rule(r"\.20\..*experts", "cpu", out_device="cuda:0") + SOUND,
            "rule 1 .* layer 20 the out_device cuda:0",
        ),
        (
            rule(r"\.3\..*q_proj", "cuda:0", prefill_device="cuda:1") + SOUND,
            "rule 1 .* prefill_device cuda:1",
        ),
        (SOUND.replace("17: ", "20: "), "rule 1's transfer_map leaves the input of layers 17-19"),
        (SOUND.replace("17: cuda:1", "17: cuda:1\n        60: cuda:2"), "names layer 60"),
        (SOUND.replace("[2-9]\\\\d", "[23]\\\\d"), "no rule places layers 40-47; put on cuda:1"),
        (SOUND.replace("|^model\\\\.norm", ""), "no rule places model.norm"),
        (SOUND.replace("False", '"False"'), "rule 2, line 16: recursive is the text"),
        (rule("^model.layers$", generate_devise="cpu") + SOUND, "rule 1, line 6: .* is it generate_device"),
    ],
    ids=lambda text: text[-30:],
)
def test_warnings_name_the_rule(place, text, warning):
    found = place(text)
    assert borders(found) == [("cuda:0", 0, 16), ("cuda:1", 17, 47)]
    (only,) = found.warnings
    assert re.search(warning, only)


def test_a_lopsided_split_is_named_with_an_even_one(place):
    (only,) = place(SOUND, free=(10, 10)).warnings
    assert re.search(r"lopsided: cuda:1 gets 31 layers.*rules 4, 6.*cuda:0 gets 17.*at layer 24", only)


def test_the_first_match_wins_and_a_wrapper_that_is_not_recursive_holds_its_children(place):
    def first_stage(**options):
        return borders(place(rule(r"\.17$", "cuda:0", **options) + SOUND))[0]

    assert (first_stage(), first_stage(recursive=False)) == (("cuda:0", 0, 16), ("cuda:0", 0, 17))
    assert place(rule(EARLY + ".*experts", "cuda:0") + SOUND).host_experts == set(range(17, 48))


def test_a_transfer_map_alone_places_layers_unless_its_keys_are_quoted(place):
    text = rule("^model$", transfer_map={5: "cuda:1", '"9"': "cuda:0"})
    found = place(text)
    assert borders(found) == [("cuda:0", 0, 4), ("cuda:1", 5, 47)]
    assert "rule 1, line 8: the quoted layer 9" in found.warnings[0]


def test_mixtral_has_its_own_names_and_classes(place, moe):
    text = (
        rule(r"block_sparse_moe\.experts$", "cpu")
        + rule(r"\.[01]\.", "cpu", of_class="m.MixtralAttention", recursive=False)
        + rule(r"layers\.[23]", "cuda")
    )
    found = place(text, "cuda:0", (1,), load_model(moe))
    assert (borders(found), found.host_experts) == ([("cpu", 0, 1), ("cuda:0", 2, 3)], set(range(4)))


def test_classes_are_never_imported(place, tmp_path, monkeypatch):
    (tmp_path / "named_in_rules.py").write_text("class Linear: pass")
    monkeypatch.syspath_prepend(tmp_path)
    place(SOUND.replace("torch.nn", "named_in_rules").replace("operators", "named_in_rules"))
    assert "named_in_rules" not in sys.modules


def test_gpus_go_by_name_and_otherwise_in_order(place):
    assert borders(place(SOUND, "cuda:1,cuda:0")) == [("cuda:0", 0, 16), ("cuda:1", 17, 47)]
    assert borders(place(SOUND, "cuda:3,cuda:2")) == [("cuda:3", 0, 16), ("cuda:2", 17, 47)]
    with pytest.raises(InputError, match=r"use 2 GPUs.*--devices cpu,cpu"):
        place(SOUND, "cpu", (1,))


ALIAS_BOMB = "- &a0 [x, x, x, x]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            SOUND.replace("  recursive", "    recursive"),
            "rule 2, line 16: recursive stands under replace, but belongs in the rule",
        ),
        (
            SOUND.replace('      generate_device: "cpu"', '    generate_device: "cpu"'),
            "rule 2, line 15: .* belongs under kwargs",
        ),
        (SOUND.replace("    kwargs", "  kwargs", 1), "rule 1, line 5: kwargs .* belongs under replace"),
        (SOUND.replace("  replace", "  replase", 1), "rule 1, line 3: 'replase' .* is it replace"),
        (
            pasted(SOUND).replace('  generate_device: "cpu"', "  name: x"),
            "rule 2, line 18: name stands under kwargs",
        ),
        (SOUND.replace("    name", "    class: a\n    class", 1), "rule 1, line 3: 'class' is there twice"),
        (SOUND.replace('"cuda:1"', "gpu1"), "rule 4, line 32: generate_device is 'gpu1'"),
        ("- match: {}\n  replace: {}", "rule 1, line 1: it needs match"),
        ("- match: {name: , class: a}\n  replace: {}", "rule 1, line 1: name has no value"),
        (SOUND.replace("    name", "  name", 1), "rule 1, line 2: name .* belongs under match"),
        ("- match: {name: a}", "rule 1, line 1: it needs replace"),
        ("- match: {name: !!python/name:os.getcwd }\n  replace:", "plain text"),
        (SOUND[2:], "not valid YAML"),
        (SOUND + "- match: [", f"line {len(SOUND.splitlines()) + 1}: not valid YAML"),
        (SOUND + "\0", "control character"),
        (rule("(") + SOUND, "rule 1, line 1: .* not a regular expression"),
        (rule(r"\.30\.", "cuda:0") + SOUND, "one unbroken range"),
        ("", "holds no rules"),
        ("Just words", "holds no rules"),
        ("<!DOCTYPE html>", "HTML page"),
        (ALIAS_BOMB, r"^[^:]*, line \d+: the file has more than 50,000 values"),
        ("- &self [*self]", "more than 50,000 values"),
        ("[" * 20, "levels of nesting"),
        ("- {}\n" * 513, "the limit is 512"),
        ("#" * 300_000, "too large"),
    ],
    ids=lambda text: text[-30:].replace("\0", ""),
)
def test_refusals_name_the_cause(place, text, cause):
    with pytest.raises(InputError, match=cause):
        place(text)


def test_a_runaway_pattern_is_stopped(place, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.1)
    with pytest.raises(InputError, match="rule 1, line 1: matching took more than"):
        place(rule(r"^(.|.|..)*(.|.|..)*\1\2[!?]") + SOUND)


def test_rules_and_flags_do_not_mix(place):
    with pytest.raises(InputError, match="leave out -ts"):
        place(SOUND, tensor_split="1,1")


@pytest.mark.parametrize("text", [SOUND, by_hand()], ids=["sound", "by hand"])
def test_pasted_rules_split_cpu_stages_at_17_with_unchanged_logits(scout, tmp_path, text):
    (path := tmp_path / "rules.yaml").write_text(pasted(text), "utf-8")
    manual = Manual(rules=path)
    plan = make_plan(scout.checkpoint, Settings(devices="cpu,cpu", runtime="local", manual=manual))
    assert [stage.layers for stage in plan.stages] == [(0, 16), (17, 47)]
    answers = []
    for stages, settings in ((1, {}), (2, {"manual": manual})):
        with start(scout.checkpoint, stages, micro_batch=32, **settings) as pipeline:
            answers.append(
                answer(
                    pipeline, prompt=PROMPT, max_tokens=12, sampling=SamplingParams(temperature=0), logprobs=5
                )
            )
    assert answers[0] == answers[1]
