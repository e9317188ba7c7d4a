"""The fuzzers' targets, on a seeded run of their mutations."""

import importlib
import math
import random

import pytest

from pipe.errors import InputError
from tests.fuzz import extremes
from tests.fuzz.mutations import restructured
from tests.support.models.llama4 import random_llama4


@pytest.mark.parametrize(
    ("reader", "rounds"), [("gguf", 200), ("safetensors", 400), ("sdnq", 150), ("rules", 100)]
)
def test_a_changed_input_is_read_or_refused_as_bad_input(tmp_path, reader, rounds):
    target, dice, refused = importlib.import_module(f"tests.fuzz.{reader}_target"), random.Random(0), 0
    seeds = list(target.seeds(tmp_path, thorough=False))
    target.read(seeds[0], tmp_path)
    for _ in range(rounds):
        seed = dice.choice(seeds)
        data = restructured(target, seed, dice, tmp_path) if dice.random() < 0.8 else None
        at = dice.randrange(len(seed))
        try:
            target.read(data or seed[:at] + dice.randbytes(1) + seed[at + dice.randrange(3) :], tmp_path)
        except InputError:
            refused += 1
    assert rounds / 20 < refused < rounds * 19 / 20


def test_every_key_and_shape_at_its_extremes_is_read_or_refused_as_bad_input(tmp_path):
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    checkpoint = random_llama4(tmp_path / "model.gguf", layers=1, metadata=yarn)
    assert "llama4.rope.scaling.yarn_beta_fast = 5e-324" in dict(extremes.variants(checkpoint))
    assert list(extremes.faults(checkpoint, most_seconds=math.inf)) == []
