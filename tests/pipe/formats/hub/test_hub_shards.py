"""A node of a cluster fetches the headers of a hub model, and then only some of its shards."""

import numpy as np
import pytest

from pipe.errors import InputError
from pipe.formats.hub.store import pin
from pipe.formats.io.reads import read_values
from pipe.formats.locate import open_model, pinned_name
from tests.support.hub import SHARDS, contents, prune

NAME = "org/repo:UD-Q2_K_XL"


def present(checkpoint):
    return [path.exists() for path in checkpoint.shards]


def test_headers_give_the_whole_index_and_an_absent_shard_gives_no_bytes(hub):
    headers = open_model(NAME, shards=())
    assert present(headers) == [False] * 3 and len(headers.tensors) == 3
    some = open_model(pinned_name(NAME, headers), shards=[1])
    assert present(some) == [False, True, False]
    np.testing.assert_array_equal(read_values(some.tensors["tensor1"], 0, 64), np.arange(64) + 1)
    with pytest.raises(InputError, match=r"00003-of-00003\.gguf: no such file"):
        read_values(some.tensors["tensor2"], 0, 64)
    assert open_model(some.path).tensors == headers.tensors
    assert pin(some.path) == pinned_name(NAME, headers)


def test_a_partial_copy_keeps_its_commit_through_a_push_and_a_prune_and_needs_no_hub(hub):
    first = open_model(NAME, shards=[0])
    hub.push("b" * 40, **{SHARDS[2]: b"another"})
    prune()
    asked = len(hub.requests)
    assert open_model(NAME, shards=[0]).path == first.path and len(hub.requests) == asked
    assert open_model(NAME, shards=[2]).shards[2].read_bytes() == hub.earlier["a" * 40][SHARDS[2]]


def test_on_one_machine_a_partial_copy_is_completed(hub):
    open_model(NAME, shards=[1])
    assert contents(NAME) == [hub.files[name] for name in SHARDS]
