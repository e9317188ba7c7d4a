"""Conversations that leave the KV cache come back from RAM or disk, in modelled stages and in real ones.

The real stages run small models with random weights.
"""

import errno
import logging
import os
import shutil
import threading
from dataclasses import replace

import pytest

from pipe.engine.dispatcher import Dispatcher
from pipe.errors import InputError
from pipe.formats.gguf.reader import open_gguf
from pipe.planning.search.parking import LEAST_FILE_BYTES
from pipe.protocol.request import Request
from pipe.scheduler import prefix_cache, restoring, resume_points
from pipe.settings.sampling import SamplingParams
from pipe.worker import state_files
from pipe.worker.state_files import StateFiles
from tests.support.modelled_stages import (
    KINDS,
    VOCABULARY,
    Client,
    ModelledPipeline,
    ask,
    modelled,
    modelled_plan,
    text,
)
from tests.support.models.tiny_flash import FLASH_KINDS
from tests.support.pipelines import PROMPT, answer, start

ONE_FITS = {"context": 512, "parallel": 1}
SETTINGS = {"sampling": SamplingParams(seed=1), "logprobs": 3, "max_tokens": 12}
SMALL = {"context": 256, "parallel": 1}
A, B, C = ([seed, *PROMPT * 3] for seed in (1, 2, 3))
NEXT = [*A, 7, 8, 9]


def cached(client):
    return client.prefills[0].cached_tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("where", [{"parked": 100}, {"disk": True}], ids=str)
def test_conversations_that_take_turns_compute_only_what_is_new(base, kind, where, monkeypatch):
    monkeypatch.setattr(prefix_cache, "LEAST_FOR_A_TAIL", 400)
    pipeline = modelled(base, **ONE_FITS, **where, **KINDS[kind])
    turns = [ask(pipeline, text(seed, 400), 20) for seed in range(3)]
    for _ in range(2):
        before, turns = turns, [ask(pipeline, turn.text + text(9, 11), 20) for turn in turns]
        for last, turn in zip(before, turns, strict=True):
            assert cached(turn) == len(last.text) - 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_long", [False, True])
def test_a_next_turn_may_drop_a_long_reasoning(base, kind, is_long, monkeypatch):
    monkeypatch.setattr(prefix_cache, "LEAST_FOR_A_TAIL", 100 if is_long else 1024)
    pipeline = modelled(base, **ONE_FITS, parked=100, **KINDS[kind])
    first = ask(pipeline, text(0, 201), 250)
    for seed in (1, 2):
        ask(pipeline, text(seed, 490))
    second = ask(pipeline, [*first.prompt[:197], VOCABULARY, *text(1, 30)])
    assert cached(second) == (193 if is_long or kind == "recurrent" else 192)


@pytest.mark.parametrize("kind", KINDS)
def test_a_dead_worker_costs_a_prompt_no_more_than_an_interval(base, kind, monkeypatch):
    monkeypatch.setattr(resume_points, "INTERVAL_TOKENS", 128)
    pipeline = modelled(base, **ONE_FITS, disk=True, **KINDS[kind])
    dispatcher, client = pipeline.dispatcher, Client(pipeline.dispatcher, text(0, 480), 5)
    pipeline.feed()
    while client.state.sequence.done < 360:
        pipeline.step(pipeline.occupied[-1])
    dispatcher.lose_state("a stage died")
    ModelledPipeline(dispatcher, pipeline.disk).drain()
    client.check(pipeline.plan)
    assert len(client.tokens) == 5 and dispatcher.stats().prompt_tokens <= 480 + 128


def test_ram_for_one_conversation_swaps_two(base):
    pipeline = modelled(base, **ONE_FITS, parked=15)
    turns = [ask(pipeline, text(seed, 481), 1) for seed in range(2)]
    assert [cached(ask(pipeline, turn.text, 1)) for turn in turns * 2] == [480] * 4


def test_a_conversation_that_is_too_long_for_the_ram_keeps_its_start(base):
    pipeline = modelled(base, **ONE_FITS, parked=5)
    first, _ = (ask(pipeline, text(seed, 500), 1) for seed in range(2))
    assert cached(ask(pipeline, first.text)) == 5 * 32


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_a_prefix_ends_where_any_stage_lacks_a_block(base, stage):
    pipeline = modelled(base, **ONE_FITS, stages=3, disk=True)
    first = ask(pipeline, text(0, 400))
    files = pipeline.disk[3, stage]
    del files[list(files)[7]]
    assert cached(ask(modelled(base, pipeline.disk, **ONE_FITS, stages=3, disk=True), first.text)) == 7 * 32


@pytest.mark.parametrize("scope", ["other:", "key:salt"])
def test_parked_state_serves_only_its_own_scope(base, scope):
    pipeline = modelled(base, **ONE_FITS, disk=True)
    ask(pipeline, text(0, 400), cache_scope="key:")
    restarted = modelled(base, pipeline.disk, **ONE_FITS, disk=True)
    assert [cached(ask(restarted, text(0, 400), cache_scope=each)) for each in (scope, "key:")] == [0, 384]


def test_streams_and_prompts_go_on_while_a_disk_hangs(base):
    plan = modelled_plan(base, context=2048, disk=True)
    pipeline = ModelledPipeline(Dispatcher(plan))
    ask(pipeline, text(0, 400))
    pipeline = ModelledPipeline(Dispatcher(plan), pipeline.disk)
    pipeline.stages[1].files.hangs = True
    returning, *others = (
        Client(pipeline.dispatcher, text(n, length), 30) for n, length in enumerate((401, 9, 300))
    )
    pipeline.feed()
    for _ in range(3000):
        pipeline.step(pipeline.occupied[-1])
    assert [len(client.tokens) for client in (returning, *others)] == [0, 30, 30]
    pipeline.stages[1].files.hangs = False
    pipeline.drain()
    returning.check(plan)
    assert cached(returning) == 384
    assert max(len(batch.transfers.restores) for batch in pipeline.sent if batch.transfers) == 2


def test_a_disk_that_never_answers_is_given_up(base, monkeypatch):
    monkeypatch.setattr(restoring, "MOST_FRUITLESS_PIECES", 20)
    ask(pipeline := modelled(base, **ONE_FITS, disk=True), text(0, 400))
    pipeline = modelled(base, pipeline.disk, **ONE_FITS, disk=True)
    pipeline.stages[0].files.hangs = True
    assert cached(ask(pipeline, text(0, 400))) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_parked_system_prompt_serves_new_tasks(base, kind):
    pipeline = modelled(base, **ONE_FITS, parked=200, **KINDS[kind])
    tasks = [[*text(n % 2, 420), n // 2, *text(n, 70)] for n in range(6)]
    assert [cached(ask(pipeline, task)) for task in tasks][4:] == [416, 416]


def test_a_plan_without_snapshots_still_resumes_before_a_dropped_reasoning(base):
    pipeline = modelled(base, **ONE_FITS, stages=1, snapshots=0, disk=True)
    first = ask(pipeline, text(0, 201), 50)
    assert cached(ask(pipeline, [*first.prompt[:197], VOCABULARY, *text(1, 30)])) == 193


def test_a_restore_never_overwrites_what_its_micro_batch_copies(base, monkeypatch):
    """One request goes on from the middle of a cached block, which the other's restore then evicts."""
    monkeypatch.setattr(restoring, "RESTORE_BYTES", 1 << 40)
    pipeline = modelled(base, context=288, parallel=2, chunk=70, parked=100, snapshots=2)
    parked, _, resident = (ask(pipeline, text(n, size)) for n, size in enumerate((142, 272, 110)))
    clients = [Client(pipeline.dispatcher, [*each.prompt, 1], 3) for each in (resident, parked)]
    pipeline.drain()
    for client in clients:
        client.check(pipeline.plan)


def test_a_long_prompt_parks_what_it_evicts_chunk_by_chunk(base):
    pipeline = modelled(base, **ONE_FITS, chunk=64, parked=100)
    for seed in range(2):
        ask(pipeline, text(seed, 500))
    assert {len(batch.transfers.parks) for batch in pipeline.sent if batch.transfers} <= {1, 2}
    assert sum(len(batch.transfers.parks) for batch in pipeline.sent if batch.transfers) == 15


def resume(coordinator, prompt=NEXT, **request):
    """Returns how many tokens were cached, once the answer has had the bits of a fresh start."""
    before = coordinator.stats().cached_tokens
    resumed = answer(coordinator, prompt=prompt, **SETTINGS, **request)
    assert resumed == answer(coordinator, prompt=prompt, cache_prompt=False, **SETTINGS)
    return coordinator.stats().cached_tokens - before


def save(model, folder, prompts=(A,), stages=2, **settings):
    with start(model, stages, **SMALL, cache_dir=folder, **settings) as coordinator:
        for prompt in prompts:
            answer(coordinator, prompt=prompt, **SETTINGS)


def files_in(folder):
    return sorted(folder.glob("conversations/*/*"))


@pytest.mark.parametrize("kind", ["full", "windowed", "recurrent", *FLASH_KINDS])
@pytest.mark.parametrize("settings", [{}, {"key_type": "q8_0", "experts": "pool"}], ids=str)
def test_state_comes_back_from_ram_and_disk_with_the_same_bits(models, kind, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(prefix_cache, "LEAST_FOR_A_TAIL", 200)
    expected = len(A) - resume_points.TAIL_TOKENS
    with start(models[kind], **SMALL, cache_ram=16 << 20, **settings) as coordinator:
        for prompt in (A, B, C):
            answer(coordinator, prompt=prompt, **SETTINGS)
        assert resume(coordinator) == expected
    save(models[kind], tmp_path, **settings)
    with start(models[kind], **SMALL, cache_dir=tmp_path, cache_ram=0, **settings) as coordinator:
        assert resume(coordinator) == expected == coordinator.stats().restored_tokens


@pytest.mark.parametrize("kind", ["windowed", "recurrent"])
def test_the_torch_back_end_restores_too(models, kind, tmp_path):
    answers = []
    for _ in range(2):
        with start(
            models[kind], **SMALL, cache_dir=tmp_path, backend="torch", key_type="q8_0"
        ) as coordinator:
            answers.append([token[1] for token in answer(coordinator, prompt=A, **SETTINGS)])
            restored = coordinator.stats().restored_tokens
    assert restored >= 192 and answers[0] == pytest.approx(answers[1], abs=0.02)


def test_without_ram_or_a_folder_nothing_is_parked(moe):
    with start(moe, **SMALL, cache_ram=0) as coordinator:
        for prompt in (A, B, C):
            answer(coordinator, prompt=prompt, **SETTINGS)
        assert resume(coordinator) == 0


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place:][1:]


DAMAGE = {
    "cut": lambda content, other: content[:-1],
    "empty": lambda content, other: b"",
    "longer": lambda content, other: content + b"\0",
    "version": lambda content, other: flipped(content, 7),
    "state": lambda content, other: flipped(content, -1),
    "another block's": lambda content, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_wrong_file_is_a_miss_and_is_written_anew(moe, tmp_path, damage):
    save(moe, tmp_path)
    victim, other = files_in(tmp_path)[:2]
    sound = victim.read_bytes()
    victim.write_bytes(DAMAGE[damage](sound, other.read_bytes()))
    with start(moe, **SMALL, cache_dir=tmp_path) as coordinator:
        assert resume(coordinator) < 192
    assert victim.read_bytes() == sound


@pytest.mark.parametrize("change", ["weights", "split", "key_type", "rope"])
def test_files_serve_only_their_own_model_layout_and_types(moe, tmp_path, change):
    path = tmp_path / "model.gguf"
    shutil.copy(moe.path, path)
    save(open_gguf(path), tmp_path)
    if change == "weights":  # with the same size and date
        status, tensor = path.stat(), moe.tensors["blk.0.attn_k.weight"]
        path.write_bytes(flipped(path.read_bytes(), tensor.offset + tensor.nbytes // 3))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with start(open_gguf(path), 1, **SMALL) as coordinator:
        rope = replace(coordinator.plan.rope, freq_base=777.0)
    settings = {"split": {"stages": 1}, "key_type": {"key_type": "q8_0"}, "rope": {"rope": rope}}
    with start(open_gguf(path), **SMALL, cache_dir=tmp_path, **settings.get(change, {})) as coordinator:
        assert resume(coordinator) == 0


def test_files_are_private_and_apart_for_each_key(moe, tmp_path):
    folder = tmp_path / "new" / "cache"
    with start(moe, **SMALL, cache_dir=folder) as coordinator:
        for scope in ("one:", "one:salt", "two:"):
            answer(coordinator, prompt=A, cache_scope=scope, **SETTINGS)
    assert sorted(len(list(owner.iterdir())) for owner in folder.glob("*/*")) == [12, 24]
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.rglob("*"))} == {0o600, 0o700}


def test_the_least_recently_used_files_go_and_no_foreign_ones(moe, tmp_path):
    most, prompts = 16 << 20, [[seed, *A[1:]] for seed in range(10, 22)]
    (foreign := tmp_path / "conversations" / "notes.txt").parent.mkdir()
    foreign.write_text("mine")
    save(moe, tmp_path, [each for prompt in prompts for each in (A, prompt)], cache_dir_size=most)
    assert most / 2 < len(files_in(tmp_path)) * LEAST_FILE_BYTES <= most and foreign.exists()
    with start(moe, **SMALL, cache_dir=tmp_path, cache_dir_size=most) as coordinator:
        assert [resume(coordinator, prompt) for prompt in (A, prompts[-1], prompts[0])] == [192, 192, 0]


def test_a_full_disk_stops_the_saving_and_nothing_else(moe, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(StateFiles, "_header", full)  # once the file has been made
    with caplog.at_level(logging.WARNING, "pipe"), start(moe, 1, **SMALL, cache_dir=tmp_path) as coordinator:
        assert [resume(coordinator, prompt) for prompt in (A, B, C)] == [0, 0, 0]
        assert resume(coordinator) == 192  # from RAM
    assert not files_in(tmp_path)
    cause = f"{tmp_path}/conversations cannot be written: No space left on device"
    assert caplog.messages == [f"conversations are not saved while {cause}"]


def test_a_small_disk_keeps_the_latest_conversations(moe, tmp_path, monkeypatch):
    def usage(_):
        used = sum(path.stat().st_size for path in files_in(tmp_path))
        return 0, used, room - used

    save(moe, tmp_path, stages=1)
    room = 5 * sum(path.stat().st_size for path in files_in(tmp_path)) // 2
    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(state_files, "LEAST_FILE_BYTES", 1)
    save(moe, tmp_path, [B, C, [4, *A[1:]]], stages=1)
    assert usage(None)[2] >= 0
    with start(moe, 1, **SMALL, cache_dir=tmp_path) as coordinator:
        assert resume(coordinator, [4, *A[1:]]) == 192


def test_a_stream_runs_while_a_read_hangs(moe, tmp_path, monkeypatch):
    save(moe, tmp_path)
    read, reading, released = StateFiles._read, threading.Event(), threading.Event()
    monkeypatch.setattr(StateFiles, "_read", lambda *own: reading.set() or (released.wait(60) and read(*own)))
    with start(moe, context=1024, parallel=2, cache_dir=tmp_path) as coordinator:
        events, ended = [], threading.Event()
        coordinator.submit(Request(prompt=NEXT, max_tokens=1), lambda _: ended.set(), events.append)
        assert reading.wait(60) and len(answer(coordinator, prompt=B[:50], **SETTINGS)) == 12
        assert not events
        released.set()
        assert ended.wait(60) and events[0].cached_tokens == 192


def test_a_folder_that_cannot_be_made_is_refused(moe, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"--cache-dir: .*file/conversations cannot be used: File exists"):
        save(moe, tmp_path / "file")
