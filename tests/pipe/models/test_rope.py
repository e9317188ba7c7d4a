"""The trained length under RoPE scaling."""

from pathlib import Path

import pytest

from pipe.formats.checkpoint import Checkpoint
from pipe.models.header import ModelHeader
from pipe.models.rope import read_trained_context
from pipe.settings.rope import RopeOverrides

LINEAR = {"type": "linear", "factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 250}


@pytest.mark.parametrize(
    ("in_file", "flags", "length"),
    [
        ({}, {}, 1000),
        ({}, {"freq_scale": 0.25}, 4000),
        ({}, {"freq_scale": 0.25, "original_context": 800}, 4000),
        ({}, {"freq_scale": 0.25, "scaling": "yarn"}, 4000),
        ({}, {"freq_scale": 0.25, "scaling": "yarn", "original_context": 800}, 3200),
        ({}, {"scaling": "yarn", "original_context": 800}, 1000),
        ({}, {"freq_scale": 0.25, "scaling": "none"}, 1000),
        (LINEAR, {}, 1000),
        (LINEAR, {"freq_scale": 0.125}, 2000),
        (LINEAR, {"scaling": "none"}, 250),
        (YARN, {}, 1000),
        (YARN | {"original_context_length": 800}, {}, 3200),
        (YARN, {"freq_scale": 0.125}, 2000),
        (YARN, {"original_context": 500}, 2000),
        (YARN, {"scaling": "none"}, 250),
    ],
)
def test_the_trained_length(in_file, flags, length):
    metadata = {"general.architecture": "llama", "llama.context_length": 1000}
    metadata |= {f"llama.rope.scaling.{key}": value for key, value in in_file.items()}
    header = ModelHeader(Checkpoint(Path("test.gguf"), (), metadata, {}))
    assert read_trained_context(header, RopeOverrides(**flags)) == length
