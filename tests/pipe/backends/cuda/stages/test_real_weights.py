"""A real model on two emulated GPUs. `bench.gpu --emulate --model FILE` does this for larger ones."""

import launch
from pipe.formats.locate import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm2_gives_the_first_tokens_of_the_cpu_back_end(emulate, unchecked):
    model = open_model(MODEL).path  # before `emulate` empties the cache
    emulate(1 << 30, 1 << 30)
    answers = []
    for devices in ("cpu", "cuda:0,cuda:1"):
        with launch.start(model, devices=devices, runtime="local", context=32) as pipeline:
            answer = pipeline.generate("The capital of France is", max_tokens=2, temperature=0)
            answers.append((answer.text, [stage.backend for stage in pipeline.plan.stages]))
    assert answers == [(" Paris.", ["cpu"]), (" Paris.", ["cuda", "cuda"])]
