"""A real model on two emulated GPUs. `bench.gpu --emulate --model FILE` does this for larger ones."""

import launch
from bench.support.logits import Evaluator, exact_backend, gpu_backend, kl_divergence
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from pipe.text.tokenizer.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry left the harbour at 6:40, and the fog lifted before it had passed the second buoy.\n\n"
    "def area(radius):\n    return 3.14 * radius ** 2\n"
)


def test_smollm2_gives_the_first_tokens_of_the_cpu_back_end(emulate, unchecked):
    model = open_model(MODEL).path  # before `emulate` empties the cache
    emulate(1 << 30, 1 << 30)
    answers = []
    for devices in ("cpu", "cuda:0,cuda:1"):
        with launch.start(model, devices=devices, runtime="local", context=32) as pipeline:
            answer = pipeline.generate("The capital of France is", max_tokens=2, temperature=0)
            answers.append((answer.text, [stage.backend for stage in pipeline.plan.stages]))
    assert answers == [(" Paris.", ["cpu"]), (" Paris.", ["cuda", "cuda"])]


def test_smollm2s_prompt_on_tensor_cores_stays_near_its_float32_evaluation(emulate, unchecked, drivers):
    """The bound is the cpu back end's. `bench.accuracy --device emulator` compares with llama.cpp."""
    checkpoint = open_model(MODEL)
    model, tokens = load_model(checkpoint), load_tokenizer(checkpoint).encode(TEXT)
    emulate(1 << 30)
    exact, got = (
        Evaluator(model, backend, len(tokens)).logits(tokens, len(tokens))
        for backend in (exact_backend, gpu_backend)
    )
    assert kl_divergence(exact, got).mean() < 6e-3
    assert {"matmul", "flash_attend"} <= {name.partition("<")[0] for name in drivers[0].kernels_run}
