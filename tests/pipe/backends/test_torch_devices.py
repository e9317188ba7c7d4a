"""The torch back end mixes no devices. Fake CUDA tensors check that without a GPU: they hold no values."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pipe.backends.backend import finish
from pipe.backends.torch import ops as definitions
from pipe.backends.torch.backend import TorchBackend
from pipe.backends.torch.dequantize import dequantize
from pipe.formats.quants import RUNNABLE, quant_type
from pipe.models.registry import ARCHITECTURES, load_model
from pipe.program.batch import FULL, RECURRENT, WINDOWED, Capacity, Chunk, StateCopy
from pipe.program.ops import Experts
from pipe.program.rewrites import with_pool
from pipe.protocol.sizes import size_mailboxes
from tests.support.models.architectures import CASES
from tests.support.models.bailing import random_bailing, write_bailing
from tests.support.models.converted import converted
from tests.support.models.llama4 import random_llama4
from tests.support.models.random_weights import random_moe
from tests.support.pools import finish_with_zeros, unserved_client

GPU = "cuda:1"  # not the default one, so that a bare "cuda" shows too
GROUPS = (FULL, WINDOWED, RECURRENT)
# These select the GPU before they dispatch, which a build of torch without CUDA cannot.
NEED_THE_DRIVER = (torch.Tensor.__getitem__, torch.Tensor.__setitem__, torch.Tensor.contiguous)
WRITERS = {
    "llama": lambda path: random_moe(path, layers=2),
    "llama4": lambda path: random_llama4(path, step=2),
    "granitemoe": lambda path: random_moe(
        path, layers=2, architecture="granitemoe", metadata={"logit_scale": 2.0}
    ),
    "bailingmoe3": lambda path: write_bailing(path, random_bailing()),
    **{case.architecture: partial(converted, name) for name, case in CASES.items()},
}


class WithoutGpu(TorchFunctionMode):
    """Stands in for what fake tensors cannot do."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.numpy:
            assert arguments[0].device.type == "cpu"
            return np.zeros(arguments[0].shape, np.float32)
        if function is torch.where and len(arguments) == 1:
            return (arguments[0].new_zeros(len(arguments[0]), dtype=torch.long),) * 2
        if function in NEED_THE_DRIVER:
            devices = {leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)}
            if len(devices) > 1:
                raise RuntimeError(f"{function.__name__} needs the same device, and got {devices}")
            result = function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments))
            return result if result is None else result.to(*devices)
        return function(*arguments, **keywords or {})


def run_on_fake_gpu(model):
    """Two stages, with any experts of the last layer divided between its stage and the pool."""
    capacity = Capacity(4, 4, 4, sequences=2, window_blocks=4, key_type="q8_0", value_type="f16")
    chunks = [Chunk([1, 2, 3], 39, {group: [1, 0] for group in GROUPS}, [4, 5, 6])]
    first, last = model.record(range(1)), model.record(range(1, model.layer_count))
    moe_layers = [op.layer for op in last.body.ops if isinstance(op, Experts)]
    first_expert_alone = mock.patch.object(FakeTensor, "tolist", lambda uses: [1] + [0] * (len(uses) - 1))
    with FakeTensorMode(allow_non_fake_inputs=True), WithoutGpu(), first_expert_alone, ExitStack() as clients:
        streams = finish(TorchBackend(first, capacity, GPU).steps(0, chunks, ()))
        backend = TorchBackend(with_pool(last, dict.fromkeys(moe_layers[-1:], (0,))), capacity, GPU)
        if moe_layers:
            size = size_mailboxes(next(op for op in last.body.ops if isinstance(op, Experts)), capacity)
            backend.connect(clients.enter_context(unserved_client(size))[0])
        results = finish_with_zeros(backend.steps(0, chunks, streams))
        for group in GROUPS:
            backend.copy_state(StateCopy(group, 0, 1))
        return backend.logits(results)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_stays_on_its_gpu(tmp_path, architecture):
    model = load_model(WRITERS[architecture](tmp_path / "model.gguf"))
    assert run_on_fake_gpu(model).shape == (3, model.vocab_size)


@pytest.mark.parametrize("kind", RUNNABLE)
def test_every_type_is_expanded_on_its_gpu(kind):
    with FakeTensorMode(), WithoutGpu():
        rows = torch.zeros(2, quant_type(kind).block_bytes, dtype=torch.uint8, device=GPU)
        assert dequantize(rows, quant_type(kind)).device == torch.device(GPU)


@pytest.mark.parametrize("elsewhere", ["cpu", "cuda:0"])
def test_a_tensor_on_another_device_is_caught(moe, monkeypatch, elsewhere):
    monkeypatch.setattr(definitions.TorchFrame, "positions", lambda _: torch.arange(3, device=elsewhere))
    with pytest.raises(RuntimeError, match=r"two different devices|same device"):
        run_on_fake_gpu(load_model(moe))
