"""Small random models, plans that put their stages on GPUs, and their distance from the torch back end."""

from dataclasses import replace
from unittest import mock

import gguf
import numpy as np

from pipe.backends.backend import forward
from pipe.backends.torch.backend import TorchBackend
from pipe.models.registry import load_model
from pipe.planning.planner import make_plan
from pipe.program.batch import FULL, RECURRENT, WINDOWED, Capacity, Chunk
from pipe.settings import Settings
from pipe.settings.rope import RopeOverrides
from pipe.settings.sampling import SamplingParams
from pipe.worker.loading import page_map
from tests.support.models import llama4
from tests.support.models.random_weights import random_tensor, write_gguf
from tests.support.pipelines import PROMPT, answer_all

CHUNK = 36  # longer than a decoding graph, so a prompt of 45 takes both ways
# Of log-probabilities, whose spread is about 1. Activations are rounded to int8 or float16 on the way.
TOLERANCE = 0.05
TOLERANCES = {"llama": TOLERANCE, "granitemoe": TOLERANCE, "bailingmoe3": 0.005, "llama4": 0.005}


class SmallModels(dict):
    """By architecture, or by a case of architectures.py. Each is written at its first use."""

    def __init__(self, folder):
        self._folder = folder

    def __missing__(self, name):
        path = self._folder / f"{name}.gguf"
        if name == "bailingmoe3":
            from tests.support.models.bailing import random_bailing, write_bailing

            self[name] = write_bailing(path, random_bailing(num_hidden_layers=3))
        elif name == "llama4":
            # In floats: with one expert for each token, int8 rounding would tip some choices, and all after.
            with mock.patch.object(
                llama4, "random_tensor", lambda rng, _, shape: random_tensor(rng, "F32", shape)
            ):
                self[name] = llama4.random_llama4(path)
        elif name in ("llama", "granitemoe"):
            self[name] = random_small(path, name)
        else:
            from tests.support.models.converted import converted

            self[name] = converted(name, path)
        return self[name]


def random_small(path, architecture, vocab=101, downs=("Q8_0", "Q8_0"), **options):
    """A dense llama, or a granitemoe whose head is its embedding table. `downs` has a type for each layer."""
    rng, width, hidden, layers = np.random.default_rng(0), 64, 32, len(downs)
    stack, suffix = ((6,), "_exps") if architecture == "granitemoe" else ((), "")
    shapes = {"token_embd": (vocab, width), **({} if stack else {"output": (vocab, width)})}
    norms, kinds = ["output_norm"], {}
    for layer in range(layers):
        own = {"attn_q": (width, width), "attn_k": (32, width), "attn_v": (32, width)}
        own |= {"attn_output": (width, width), f"ffn_down{suffix}": (*stack, width, hidden)}
        own |= {f"ffn_{name}{suffix}": (*stack, hidden, width) for name in ("gate", "up")}
        own |= {"ffn_gate_inp": (*stack, width)} if stack else {}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        kinds |= {f"blk.{layer}.ffn_gate_inp": "F32", f"blk.{layer}.ffn_down{suffix}": downs[layer]}
    tensors = {
        f"{name}.weight": random_tensor(rng, kinds.get(name, "Q8_0"), shape) for name, shape in shapes.items()
    }
    for name in norms:
        tensors[f"{name}.weight"] = (
            rng.uniform(0.5, 1.5, width).astype(np.float32),
            gguf.GGMLQuantizationType.F32,
        )
    header = {
        "block_count": layers,
        "context_length": 256,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    if stack:
        header |= {"expert_count": 6, "expert_used_count": 2}
        header |= {"embedding_scale": 2.0, "residual_scale": 0.7, "logit_scale": 1.5}
    return write_gguf(path, tensors, header, architecture, **options)


def plan_on(checkpoint, gpus, *, resident=(), stream_from=None, rows_on_demand=False, **settings):
    """Puts a stage on each GPU; None is the CPU. Each holds the `resident` of its first pooled layer."""
    devices = ",".join(["cpu"] * len(gpus))
    sizes = {"context": 192, "parallel": 3, "micro_batch": CHUNK}
    plan = make_plan(checkpoint, Settings(devices=devices, runtime="local", **sizes | settings))

    def moved(stage, gpu):
        offloaded = tuple(
            replace(each, resident=() if rank else resident, stream_from=stream_from)
            for rank, each in enumerate(stage.offloaded)
        )
        stage = replace(stage, device="cuda:0", backend="cuda", gpu_uuid=gpu, offloaded=offloaded)
        return replace(stage, stream_from_unpinned=stream_from, rows_on_demand=rows_on_demand)

    stages = [moved(stage, gpu) if gpu else stage for stage, gpu in zip(plan.stages, gpus, strict=True)]
    return replace(
        plan, stages=tuple(stages), capacity=replace(plan.capacity, frames=max(plan.capacity.frames, 2))
    )


def paged(checkpoint, slots=2):
    """Settings for a cache so small that a layer's experts push each other out."""
    pages = page_map(load_model(checkpoint, RopeOverrides()))
    return {"experts": "pool", "expert_cache": slots * pages.smallest_bytes}


def whole_program(checkpoint):
    model = load_model(checkpoint, RopeOverrides())
    return model.record(range(model.layer_count))


def torch_logprobs(checkpoint, tokens):
    """After each token, from the whole model in one piece."""
    capacity = Capacity(len(tokens), len(tokens), kv_blocks=4, window_blocks=4)
    backend = TorchBackend(whole_program(checkpoint), capacity)
    tables = {FULL: [0, 1, 2, 3], WINDOWED: [0, 1, 2, 3], RECURRENT: [0]}
    logits = backend.logits(forward(backend, [Chunk(tokens, 0, tables)], []))
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def distance(coordinator, checkpoint, prompts=(PROMPT[:45],), tokens=4, oracle=torch_logprobs):
    """The worst answer's mean error in its tokens' best log-probabilities. All prompts run at once.

    An answer counts by its median token, since rounding now and then tips a close choice of experts.
    """
    request = {"sampling": SamplingParams(temperature=0), "max_tokens": tokens, "logprobs": 10}
    answers = answer_all(coordinator, [{"prompt": prompt, **request} for prompt in prompts])
    medians = []
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = oracle(checkpoint, prompt + [token[0] for token in answer[:-1]])[len(prompt) - 1 :]
        errors = [
            np.mean([abs(row[number] - logprob) for number, logprob in token[2]])
            for token, row in zip(answer, expected, strict=True)
        ]
        medians.append(np.median(errors))
    return np.max(medians)
