"""Paged pipelines on small models with random weights."""

import errno
import fcntl
import os
import shutil
import threading
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

from pipe.engine.local import run_locally
from pipe.errors import InputError, PipelineError
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.io.direct import READ_DELAY, cached_bytes, forget
from pipe.models.registry import load_model
from pipe.planning.planner import make_plan
from pipe.protocol.request import UnreadableWeights
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from pipe.worker.loading import page_map
from tests.support.models.bailing import random_bailing, write_bailing
from tests.support.models.random_weights import random_mixed_moe
from tests.support.pipelines import PROMPT, answer, answer_all, start

REQUEST = {
    "prompt": PROMPT,
    "max_tokens": 25,
    "sampling": SamplingParams(seed=3, temperature=5),
    "logprobs": 128,
}


def cache_sizes(checkpoint):
    pages = page_map(load_model(checkpoint))
    return [pages.smallest_bytes, pages.whole_bytes // 4, pages.whole_bytes * 3 // 4, pages.whole_bytes]


def resident_answer(checkpoint, **settings):
    with start(checkpoint, 1, micro_batch=32, **settings) as coordinator:
        assert coordinator.experts is None
        return answer(coordinator, **REQUEST)


@pytest.fixture(scope="module")
def bailing(tmp_path_factory):
    path = tmp_path_factory.mktemp("bailing") / "random.gguf"
    write_bailing(path, random_bailing())
    return open_gguf(path)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("prefetch", ["off", "on", "auto"])
@pytest.mark.parametrize("model", ["mixed", "bailing"])
def test_every_cache_size_gives_the_same_bits(request, model, prefetch, stages):
    checkpoint = request.getfixturevalue(model)
    expected = resident_answer(checkpoint)
    for size in cache_sizes(checkpoint):
        with start(checkpoint, stages, micro_batch=32, expert_cache=size, prefetch=prefetch) as coordinator:
            assert answer(coordinator, **REQUEST) == expected
            assert coordinator.experts.stats().misses


def test_the_torch_back_end_pages_too(mixed):
    with start(
        mixed, 2, micro_batch=32, expert_cache=cache_sizes(mixed)[0], backend="torch", threads=1
    ) as coordinator:
        paged = answer(coordinator, **REQUEST)
    assert [token[0] for token in paged] == [
        token[0] for token in resident_answer(mixed, backend="torch", threads=1)
    ]


def test_pages_come_from_all_shards(mixed, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "split.gguf", "llama", split_max_tensors=4)
    reader = gguf.GGUFReader(mixed.path)
    for name, field in reader.fields.items():
        if name.startswith("llama."):
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    split = open_gguf(min(tmp_path.iterdir()))
    with start(split, 1, micro_batch=32, expert_cache=cache_sizes(split)[1]) as coordinator:
        assert len(coordinator.experts.paths) > 4
        assert answer(coordinator, **REQUEST) == resident_answer(mixed)


@pytest.mark.parametrize(("stages", "size"), [(1, 0), (4, 0), (2, 2)])
def test_no_deadlock_under_random_read_delays(mixed, monkeypatch, stages, size):
    """Each stage has a micro-batch in flight."""
    requests = [REQUEST | {"prompt": PROMPT[n : 2 * n + 2], "max_tokens": 12} for n in range(8)]
    with start(mixed, 1) as coordinator:
        expected = answer_all(coordinator, requests)
    monkeypatch.setenv(READ_DELAY, "1500")
    with start(
        mixed, stages, micro_batch=3, expert_cache=cache_sizes(mixed)[size], prefetch="on"
    ) as coordinator:
        assert answer_all(coordinator, requests) == expected


def test_recurrent_state_belongs_to_one_sequence_at_a_time(bailing):
    requests = [REQUEST | {"prompt": PROMPT[n : 9 * n + 1], "max_tokens": 50} for n in range(6)]
    with start(bailing, 2, context=128, parallel=3) as coordinator:
        alone = [answer(coordinator, **each) for each in requests]
        assert answer_all(coordinator, requests) == alone


def test_a_chunk_reads_each_expert_once_and_a_whole_cache_never_again(mixed):
    stacks = sum(tensor.nbytes for name, tensor in mixed.tensors.items() if "_exps" in name)
    for size, reads in ((cache_sizes(mixed)[0], 2), (cache_sizes(mixed)[-1], 1)):
        with start(mixed, 1, micro_batch=128, expert_cache=size) as coordinator:
            for _ in range(2):
                answer(coordinator, prompt=list(range(100)), max_tokens=1, cache_prompt=False)
            stats = coordinator.experts.stats()
        assert stats.hits + stats.misses == 2 * 24
        assert stats.bytes_read == stats.missed_bytes <= reads * stacks
        assert stats.misses >= 24


def test_prefetched_pages_are_used(bailing):
    for prefetch in ("on", "off"):
        with start(bailing, 1, expert_cache=cache_sizes(bailing)[2], prefetch=prefetch) as coordinator:
            answer(coordinator, **REQUEST | {"max_tokens": 100})
            assert bool(coordinator.experts.stats().predicted_misses) == (prefetch == "on")


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def replace_by_a_copy(path):
    shutil.copy2(path, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def flip_a_bit(path):
    """In each expert of one layer, and the time stamp is put back."""
    before, stack = path.stat(), open_gguf(path).tensors["blk.1.ffn_down_exps.weight"]
    content = np.memmap(path, mode="r+")
    content[stack.offset + 5 : stack.offset + stack.nbytes : stack.nbytes // stack.shape[0]] ^= 1
    content.flush()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_by_another(path):
    flip_a_bit(shutil.copy2(path, path.with_suffix(".new")))
    path.with_suffix(".new").replace(path)


def rewrite_slowly(path):
    """As `cp` does, while the request runs."""
    content, file = path.read_bytes(), path.open("wb")

    def write():
        with file:
            time.sleep(0.2)
            file.write(content)

    threading.Thread(target=write).start()


@pytest.mark.parametrize("damage", [truncate, overwrite, flip_a_bit])
def test_a_file_that_changes_mid_run_fails_requests_until_it_is_put_back(tmp_path, damage):
    checkpoint = random_mixed_moe(tmp_path / "model.gguf")
    expected, content = resident_answer(checkpoint), checkpoint.path.read_bytes()
    with start(checkpoint, 2, micro_batch=32, experts="ssd") as coordinator:
        short = {"prompt": [5], "max_tokens": 1, "sampling": SamplingParams(temperature=0), "logprobs": 5}
        before = answer(coordinator, **short)
        damage(checkpoint.path)
        with pytest.raises(UnreadableWeights, match=r"model\.gguf was changed while in use"):
            answer(coordinator, **REQUEST)
        assert answer(coordinator, **short) == before  # its experts were read before
        coordinator.experts.table.wait_for_loads()  # a damaged one would fail the next request too
        checkpoint.path.write_bytes(content)
        assert answer(coordinator, **REQUEST) == expected


@pytest.mark.parametrize(
    "change", [Path.touch, replace_by_a_copy, replace_by_another, rewrite_slowly, os.unlink]
)
def test_what_leaves_the_open_file_s_content_alone_harms_nothing(tmp_path, change):
    checkpoint = random_mixed_moe(tmp_path / "model.gguf")
    expected = resident_answer(checkpoint)
    with start(checkpoint, 2, micro_batch=32, expert_cache=cache_sizes(checkpoint)[0]) as coordinator:
        change(checkpoint.path)
        assert answer(coordinator, **REQUEST) == expected


def test_a_plan_starts_again_on_a_copy_of_its_file_but_not_on_another(tmp_path):
    checkpoint = random_mixed_moe(tmp_path / "model.gguf")
    plan = make_plan(checkpoint, Settings(micro_batch=32))
    with run_locally(plan) as coordinator:
        expected = answer(coordinator, **REQUEST)
    replace_by_a_copy(checkpoint.path)
    with run_locally(plan) as coordinator:
        assert answer(coordinator, **REQUEST) == expected
    replace_by_another(checkpoint.path)
    with pytest.raises((InputError, PipelineError), match="was changed while in use"), run_locally(plan):
        pass


def test_a_file_cut_after_planning_is_refused_at_start_up(tmp_path):
    checkpoint = random_mixed_moe(tmp_path / "model.gguf")
    pipeline = start(checkpoint, 1, experts="ssd")
    os.truncate(checkpoint.path, checkpoint.path.stat().st_size - 100)
    with pytest.raises(InputError, match="truncated"), pipeline:
        pass


@pytest.mark.parametrize("refused", ["open", "preadv"])
def test_refused_direct_reads_fall_back_and_leave_no_page_cache(tmp_path, monkeypatch, refused):
    checkpoint = random_mixed_moe(tmp_path / "model.gguf")
    expected, real = resident_answer(checkpoint), getattr(os, refused)

    def refusing(target, flags_or_buffers, *rest):
        flags = flags_or_buffers if refused == "open" else fcntl.fcntl(target, fcntl.F_GETFL)
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real(target, flags_or_buffers, *rest)

    with checkpoint.path.open() as file:
        os.fsync(file.fileno())
    forget(checkpoint.path)
    can_forget = not cached_bytes(checkpoint.path)  # not so on tmpfs
    with monkeypatch.context() as patch:
        patch.setattr(os, refused, refusing)
        with start(checkpoint, 2, micro_batch=32, expert_cache=cache_sizes(checkpoint)[1]) as coordinator:
            assert sum("refuses direct reads" in warning for warning in coordinator.plan.warnings) == 1
            assert answer(coordinator, **REQUEST) == expected
    if can_forget:
        assert cached_bytes(checkpoint.path) < checkpoint.path.stat().st_size // 10
