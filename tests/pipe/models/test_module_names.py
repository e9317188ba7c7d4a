"""Placement rules name PyTorch modules, so pipe's names for them must be transformers'."""

import pytest

from pipe.models.registry import load_model
from pipe.planning.manual.ktransformers.modules import kinds_of_class, modules_of
from tests.support.models.architectures import random_model


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe", "qwen3next", "gpt-oss", "deepseek-v3", "glm4moe"])
def test_the_parts_of_an_moe_layer_have_transformers_names(converted, case):
    theirs = {name for name, _ in random_model(case).named_modules()}
    ours = {module.name for module in modules_of(load_model(converted(case)))}
    assert {"model.layers.1.mlp.experts", "model.layers.1.post_attention_layernorm"} <= ours
    assert {name for name in ours if ".mlp" in name} <= theirs


@pytest.mark.parametrize("case", ["qwen4exp", "glm5-next", "deepseek4"])
def test_rules_find_the_experts_of_models_with_several_streams(converted, case):
    theirs = {name.replace(".language_model", ""): each for name, each in random_model(case).named_modules()}
    ours = {module.name for module in modules_of(load_model(converted(case)))}
    assert "model.layers.1.mlp.experts" in ours and {name for name in ours if ".mlp" in name} <= set(theirs)
    for name, kind in (("model.layers.1.mlp", "moe"), ("model.layers.1.mlp.experts", "experts")):
        assert kind in kinds_of_class(type(theirs[name]).__name__, case)
