import pytest

from pipe.scheduler.scheduler import Limits, Pace, Scheduler
from pipe.scheduler.sequence import Sequence


def make(stages=2, parallel=8, chunk=16, blocks=64):
    return Scheduler(Limits(stages, stages + 1, parallel, chunk, {"full": blocks}))


def fill(scheduler):
    return list(iter(scheduler.next_batch, None))


def answer(scheduler, batch):
    scheduler.retire(batch)
    for sequence in batch.sequences:
        if sequence.done == len(sequence.tokens):
            scheduler.extend(sequence, 0)


def sizes(batch):
    return [len(chunk.tokens) for chunk in batch.chunks]


def decoding(count, **limits):
    scheduler = make(**limits)
    for _ in range(count):
        scheduler.add(Sequence([1, 2]))
    answer(scheduler, scheduler.next_batch())
    return scheduler


def test_a_prompt_is_cut_into_chunks_that_overlap_across_stages():
    scheduler = make()
    scheduler.add(Sequence(list(range(40)), caches=False))
    assert [(batch.chunks[0].start, *sizes(batch)) for batch in fill(scheduler)] == [
        (0, 16),
        (16, 16),
        (32, 8),
    ]


def test_decodes_are_shared_out_evenly_as_the_pace_says():
    assert [batch.decodes for batch in fill(decoding(8))] == [4, 4]
    for count, shares in ((1, [8]), (3, [3, 3, 2])):
        scheduler = decoding(8)
        scheduler.pace = Pace(count, 16)
        assert [batch.decodes for batch in fill(scheduler)] == shares


def test_a_long_prompt_gets_a_bounded_share_while_a_stream_runs():
    scheduler = decoding(1, stages=1, chunk=64)
    scheduler.pace = Pace(1, 20)
    scheduler.add(Sequence([0] * 500))
    for _ in range(3):
        (batch,) = fill(scheduler)
        assert sizes(batch) == [1, 20]
        answer(scheduler, batch)
    scheduler.remove(batch.sequences[0])
    assert sizes(scheduler.next_batch()) == [64]


@pytest.mark.parametrize(("streams", "header_bytes"), [(16, 10**6), (15, 10**6), (4, 4400)])
def test_streams_that_fill_their_micro_batches_take_turns_with_a_prompt(streams, header_bytes):
    scheduler = Scheduler(Limits(1, 2, 32, 16, {"full": 64}, header_bytes=header_bytes))
    for _ in range(streams):
        scheduler.add(Sequence([1], sample_request_bytes=1000))
    answer(scheduler, scheduler.next_batch())
    scheduler.add(late := Sequence([0] * 100, sample_request_bytes=1000))
    decodes = []
    for _ in range(6):
        (batch,) = fill(scheduler)
        decodes.append(batch.decodes)
        answer(scheduler, batch)
    assert decodes == [streams, 0] * 3
    assert late.done >= 48


def test_the_youngest_gives_way_when_blocks_run_out():
    scheduler = make(stages=1, chunk=64, blocks=2)
    old, young = Sequence([1] * 31), Sequence([2] * 20)
    scheduler.add(old)
    scheduler.add(young)
    for _ in range(2):
        answer(scheduler, scheduler.next_batch())
    assert (scheduler.next_batch().sequences, scheduler.preemptions) == ([old], 1)


def prompt(length, token=0):
    return Sequence([token] * length, caches=False)


def run_one(scheduler):
    """Returns the next micro-batch's prompts, and removes those that it ends."""
    batch = scheduler.next_batch()
    scheduler.retire(batch)
    for sequence in batch.sequences:
        if sequence.done == len(sequence.tokens):
            scheduler.remove(sequence)
    return batch.sequences


@pytest.mark.parametrize("length", [4000, 900])
def test_a_short_prompt_has_the_next_micro_batch_to_itself(length):
    scheduler = make(stages=1, chunk=512, blocks=200)
    scheduler.add(long := prompt(length))
    run_one(scheduler)
    scheduler.add(short := prompt(11))
    assert [run_one(scheduler) for _ in range(2)] == [[short], [long]]


def test_prompts_of_about_one_length_keep_their_order():
    scheduler = make(stages=1, chunk=300)
    for sequence in (prompts := [prompt(length) for length in (250, 200, 150)]):
        scheduler.add(sequence)
    assert [run_one(scheduler) for _ in range(2)] == [prompts[:2], prompts[1:]]


def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_the_work():
    scheduler = make(stages=1, chunk=128, blocks=200)
    scheduler.add(long := prompt(4000))
    run_one(scheduler)
    for _ in range(100):
        scheduler.add(prompt(64))
    for _ in range(20):
        run_one(scheduler)
    assert long.done == 11 * 128


def test_it_gets_about_half_beside_a_stream_too():
    scheduler = decoding(1, stages=1, chunk=512, blocks=400)
    scheduler.pace = Pace(1, 32)
    scheduler.add(long := prompt(8000))
    for _ in range(200):
        scheduler.add(short := prompt(32))
        batch = scheduler.next_batch()
        answer(scheduler, batch)
        scheduler.remove(short)
    assert long.done >= (200 * 32 - 512) // 2


def test_short_prompts_pass_one_that_waits_for_room_but_not_for_ever():
    scheduler = make(stages=1, chunk=64, blocks=200)
    scheduler.add(running := prompt(4000))
    run_one(scheduler)
    scheduler.add(waiting := prompt(4000))
    passed = []
    for _ in range(40):
        scheduler.add(short := prompt(11))
        passed.append(short in run_one(scheduler) + run_one(scheduler))
        if not passed[-1]:
            break
    assert passed == [True] * 16 + [False]
    while running.running:
        run_one(scheduler)
    assert waiting in run_one(scheduler)
