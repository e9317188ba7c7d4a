from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from pipe.engine.scheduler import Scheduler, Sequence
from pipe.program.batch import BLOCK_TOKENS


def make(stages=2, parallel=8, chunk=16, blocks=64):
    return Scheduler(stages, stages + 1, parallel, chunk, {"full": blocks})


def fill(scheduler):
    return list(iter(scheduler.next_batch, []))


def answer(scheduler, pieces):
    for piece in pieces:
        if piece.scored:
            piece.sequence.tokens.append(0)
    scheduler.retire(pieces)


def test_a_prompt_is_cut_into_chunks_that_overlap_across_stages():
    scheduler = make()
    scheduler.add(Sequence(list(range(40))))
    shapes = [(piece.chunk.start, len(piece.chunk.tokens), piece.scored) for (piece,) in fill(scheduler)]
    assert shapes == [(0, 16, False), (16, 16, False), (32, 8, True)]


def test_decodes_are_shared_out_evenly_between_stages():
    scheduler = make(stages=2)
    for _ in range(8):
        scheduler.add(Sequence([1, 2]))
    (prompts,) = fill(scheduler)
    answer(scheduler, prompts)
    assert [len(batch) for batch in fill(scheduler)] == [4, 4]


def test_a_long_prompt_shares_its_micro_batches_with_running_streams():
    scheduler = make(stages=1)
    stream, long = Sequence([1, 2]), Sequence([0] * 100)
    scheduler.add(stream)
    answer(scheduler, scheduler.next_batch())
    scheduler.add(long)
    for _ in range(3):
        (batch,) = fill(scheduler)
        assert [(piece.sequence, len(piece.chunk.tokens)) for piece in batch] == [(stream, 1), (long, 15)]
        answer(scheduler, batch)


jobs = st.tuples(st.integers(1, 60), st.integers(1, 60), st.integers(0, 30), st.none() | st.integers(0, 60))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.integers(1, 4), st.integers(1, 6), st.integers(1, 40), st.integers(4, 9), st.lists(jobs, max_size=10)
)
def test_every_request_finishes_on_its_own_kv_and_no_block_leaks(stages, parallel, chunk, blocks, specs):
    """A simulated pipeline, with so few blocks that sequences are preempted, and with cancellations."""
    scheduler = make(stages, parallel, chunk, blocks)
    sequences = [Sequence([0] * prompt) for prompt, *_ in specs]
    goals, slots, in_flight = {}, {}, deque()
    for step in range(20_000):
        for sequence, (prompt, new, arrives, leaves) in zip(sequences, specs, strict=True):
            if step == arrives:
                goals[sequence] = prompt + new
                scheduler.add(sequence)
            if leaves is not None and step == arrives + leaves and goals.pop(sequence, None):
                scheduler.remove(sequence)
        in_flight += fill(scheduler)
        assert len(in_flight) <= stages + 1
        if not in_flight:
            assert not goals, "deadlock"
            if step > 30:
                break
            continue
        owners = {}
        for sequence, part, _ in (piece for batch in in_flight for piece in batch):
            assert all(owners.setdefault(block, sequence) is sequence for block in part.tables["full"])
        batch = in_flight.popleft()
        assert sum(len(piece.chunk.tokens) for piece in batch) <= chunk
        assert len(batch) <= parallel
        for sequence, part, scored in batch:
            for position in range(part.start + len(part.tokens)):
                slot = (part.tables["full"][position // BLOCK_TOKENS], position % BLOCK_TOKENS)
                if position >= part.start:
                    slots[slot] = (sequence, position)
                assert slots[slot] == (sequence, position)
            if scored and sequence in goals:
                assert part.start + len(part.tokens) == len(sequence.tokens)
                sequence.tokens.append(0)
                if len(sequence.tokens) == goals[sequence]:
                    del goals[sequence]
                    scheduler.remove(sequence)
        scheduler.retire(batch)
    assert not goals
    assert sorted(scheduler.free_blocks["full"]) == list(range(blocks))
