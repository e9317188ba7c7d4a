"""These stages have no tensors, and these clients send requests to a dispatcher over them.

A row's result is a hash of all the state that it sees, so any wrong state changes the answer.
"""

import random
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from pipe.engine.dispatcher import Dispatcher
from pipe.engine.request_state import RequestState
from pipe.errors import PipelineError
from pipe.planning.plan import MtpPlan, ParkingPlan, SpeculationPlan
from pipe.program.batch import (
    BLOCK_TOKENS,
    DROPPED,
    FULL,
    RECURRENT,
    TOKENS_BEFORE,
    WINDOWED,
    Capacity,
    Window,
    blocks_for,
    window_blocks,
)
from pipe.protocol.messages import (
    BatchFailed,
    BatchResult,
    BatchSkipped,
    MicroBatch,
    Sample,
    StageTimes,
    decode,
    encode,
)
from pipe.protocol.parking import RESTORE_BYTES
from pipe.protocol.request import PromptToken, Request
from pipe.protocol.sizes import MAX_CHAIN, size_links
from pipe.worker.discards import DiscardMark, Discards
from pipe.worker.parked_state import ParkedState

VOCABULARY = 5
GARBAGE = -7
BLOCK_BYTES = dict.fromkeys((FULL, WINDOWED, RECURRENT), 8 * BLOCK_TOKENS)


KINDS = {
    "full": {},
    "sliding": {"window": Window(50, chunked=False)},
    "chunked": {"window": Window(40, chunked=True)},
    "recurrent": {"snapshots": 2},
}


def modelled_plan(
    plan,
    *,
    stages=2,
    context=256,
    parallel=4,
    chunk=16,
    window=None,
    snapshots=None,
    rows=0,
    parked=0,
    disk=False,
    mtp=False,
):
    """Returns a small plan. `snapshots` adds recurrent state; `rows` allows drafts, so many to a batch.

    RAM holds so many `parked` blocks, and they are restored two at a time.
    With `mtp`, stages write past their chunks.
    """
    sizes, ram = (
        dict.fromkeys(BLOCK_BYTES, RESTORE_BYTES // 2),
        (parked * (BLOCK_BYTES[FULL] + 1024),) * stages,
    )
    rollback = 12 if rows and snapshots is not None else 0
    kv_blocks = blocks_for(context)
    windowed = window_blocks(window, kv_blocks, parallel, chunk) if window else 0
    capacity = Capacity(chunk, 16, kv_blocks, parallel, windowed, snapshots or 0, rollback_rows=rollback)
    head = MtpPlan(None, 1, capacity, FULL, 1, 0.001) if mtp else None
    groups = (FULL, *[WINDOWED] * bool(window), *[RECURRENT] * (snapshots is not None))
    return replace(
        plan,
        context=context,
        parallel=parallel,
        capacity=capacity,
        state_groups=groups,
        window=window,
        stages=plan.stages[:1] * stages,
        links=size_links(stages, stages, [1], capacity, max(parallel, rows), plan.vocab_size),
        speculation=SpeculationPlan(min(rows, chunk), rollback_rows=rollback, mtp=head) if rows else None,
        parking=ParkingPlan(sizes, ram, 1000, saved_blocks=1000 * disk) if parked or disk else None,
    )


def row_result(full, windowed, recurrent, token):
    return hash((tuple(full), tuple(windowed), recurrent, token)) % 2**48


def true_results(plan, tokens, more=0):
    """Returns the results of the tokens, and of so many `more` that they lead to."""
    results = []
    for position in range(len(tokens) + more):
        token = tokens[position] if position < len(tokens) else results[-1] % VOCABULARY
        windowed = results[plan.window.first_visible(position) :] if plan.window else ()
        recurrent = results[-1] if results and RECURRENT in plan.state_groups else 0
        results.append(row_result(results, windowed, recurrent, token))
    return results


class KnownDrafts:
    """This takes the place of a request's n-gram matcher, with drafts given for every position."""

    def __init__(self, text, wrong=(), chance=0.9):
        self._text = [token + (position in wrong) for position, token in enumerate(text)]
        self.chance = chance

    def follow(self, tokens):
        pass

    def drafts(self, tokens, count):
        return self._text[len(tokens) : len(tokens) + count]


def true_text(plan, prompt, new_tokens):
    return prompt + [
        result % VOCABULARY for result in true_results(plan, prompt, new_tokens)[len(prompt) - 1 :]
    ]


def over_link(message, link):
    header, matrices = encode(message)
    assert len(header) <= link.header_bytes
    return decode(header, matrices)


@dataclass
class QueuedBatch:
    """This is a message in a stage's queue, with what the stages before it have computed."""

    message: MicroBatch | BatchFailed
    mark: DiscardMark
    results: list | None  # of each chunk's rows
    damaged: tuple  # the numbers of chunks

    @property
    def chunks(self):
        return self.message.chunks if isinstance(self.message, MicroBatch) else ()


class ModelledFiles:
    """This is a stage's disk. With so much `trouble` it is slow, has a full queue, or loses a file."""

    writes = ()

    def __init__(self, files, rng=None, trouble=0.0):
        self.files, self.reads, self.hangs = files, [], False
        self._unlisted, self._rng, self._trouble = list(files), rng or random.Random(0), trouble

    def has_room(self, urgent):
        return self._rng.random() >= self._trouble

    def save(self, key, read):
        if key not in self.files:
            self.files[key] = read()

    def load(self, key):
        if self._rng.random() < self._trouble / 10:
            self.files.pop(key, None)
        self.reads.append((read := Future(), self.files.get(key)))
        return read

    def deliver(self):
        while self.reads and not self.hangs and self._rng.random() >= self._trouble:
            read, content = self.reads.pop(0)
            read.set_result(content)

    def more_keys(self):
        listed, self._unlisted = self._unlisted[:5], self._unlisted[5:]
        return listed

    def take_warning(self):
        return ""


class ModelledStage:
    def __init__(self, plan, index, files):
        self.plan, self.queue, self.discards = plan, deque(), Discards(plan.links[0].slots)
        ram, self.files = plan.parking.ram_bytes[index] if plan.parking else 0, files
        self._parked = ParkedState(self, BLOCK_BYTES, ram, files, lists=index == len(plan.stages) - 1)
        self.blocks = {
            group: [[GARBAGE] * BLOCK_TOKENS for _ in range(plan.capacity.blocks(group))]
            for group in plan.state_groups
        }

    def receive(self, message, results=None, damaged=()):
        self.queue.append(QueuedBatch(message, self.discards.admit(message), results, damaged))

    def read_state(self, group, block, out):
        out.view(np.int64)[:] = self.blocks[group][block]

    def write_state(self, group, block, content):
        self.blocks[group][block] = content.view(np.int64).tolist()

    def transfer(self, batch):
        if self.files:
            self.files.deliver()
        return batch._replace(
            report=self._parked.transfer(batch.transfers._replace(waits=False), batch.report)
        )

    def run(self, batch, damaged=()):
        """Returns each chunk's results. Those whose numbers are in `damaged` write garbage."""
        for group, source, target in batch.copies:
            self.blocks[group][target] = self.blocks[group][source].copy()
        chunks = () if batch.skipped else batch.chunks
        return [self._chunk(*chunk, index in damaged) for index, chunk in enumerate(chunks)]

    def _chunk(self, tokens, start, tables, before, tentative, damaged):
        window, results = self.plan.window, []
        stop, room = start + len(tokens), BLOCK_TOKENS * len(tables[FULL])
        assert 0 <= len(tables[FULL]) - blocks_for(stop) <= bool(self.plan.mtp)
        for position in range(stop, min(stop + MAX_CHAIN, room)) if self.plan.mtp else ():
            for group in self.blocks.keys() - {RECURRENT}:
                self.blocks[group][tables[group][position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = GARBAGE
        assert len(before) == min(start, TOKENS_BEFORE)
        state = self.blocks[RECURRENT][tables[RECURRENT][0]] if RECURRENT in self.blocks else None
        # It is a ring of results, and then the earliest position that it may go back to.
        entries = self.plan.capacity.rollback_rows + 1
        if state:
            assert tentative < entries
            if start and state[-1] > start:
                state[:] = [GARBAGE] * len(state)
            state[-1] = start + len(tokens) - tentative
        for position, token in enumerate(tokens, start):
            full = self._read(FULL, tables, 0, position)
            windowed = (
                self._read(WINDOWED, tables, window.first_visible(position), position) if window else ()
            )
            result = row_result(
                full, windowed, state[(position - 1) % entries] if state and position else 0, token
            )
            results.append(GARBAGE if damaged else result)
            for group in self.blocks:
                index, slot = (
                    (0, position % entries) if group == RECURRENT else divmod(position, BLOCK_TOKENS)
                )
                assert tables[group][index] != DROPPED
                self.blocks[group][tables[group][index]][slot] = results[-1]
        return results

    def _read(self, group, tables, first, stop):
        table = tables[group][first // BLOCK_TOKENS : blocks_for(stop)]
        assert DROPPED not in table
        slots = []
        for block in table:
            slots += self.blocks[group][block]
        return slots[first % BLOCK_TOKENS :][: stop - first]


class ModelledPipeline:
    """A token is its row's result modulo VOCABULARY, and its log-probability is the result itself."""

    def __init__(self, dispatcher, disk=None, **trouble):
        """Takes the `disk` of an earlier pipeline. Each layout has files of its own there."""
        self.dispatcher, self.plan, self.disk = dispatcher, dispatcher.plan, {} if disk is None else disk
        count, saves = len(self.plan.stages), self.plan.parking and self.plan.parking.saved_blocks
        layout = (count, rows) if (rows := self.plan.capacity.rollback_rows) else count
        files = [ModelledFiles(self.disk.setdefault((layout, n), {}), **trouble) for n in range(count)]
        self.stages = [ModelledStage(self.plan, n, own if saves else None) for n, own in enumerate(files)]
        self.sent, self.skipped = [], 0

    @property
    def occupied(self):
        return [index for index, stage in enumerate(self.stages) if stage.queue]

    def feed(self):
        for batch in self.dispatcher.micro_batches():
            assert sum(len(chunk.tokens) for chunk in batch.chunks) <= self.plan.capacity.micro_batch_tokens
            self.sent.append(over_link(batch, self.plan.links[0]))
            self.stages[0].receive(self.sent[-1])
        assert sum(len(stage.queue) for stage in self.stages) <= self.plan.links[0].slots
        self._check_blocks_in_flight()
        while self.dispatcher.outbox:
            self.dispatcher.outbox.popleft()()

    def step(self, index, fault=None):
        """Has one stage take one micro-batch. A fault is "read", or "nan" in the batch's last chunk."""
        queued = self.stages[index].queue.popleft()
        message = queued.message
        if isinstance(message, MicroBatch) and message.transfers:
            message = over_link(self.stages[index].transfer(message), self.plan.links[0])
        if isinstance(message, MicroBatch) and (queued.mark.skipped or not message.chunks):
            self.stages[index].run(message := message._replace(skipped=True))
            self.skipped += 1
        elif isinstance(message, MicroBatch):
            chunks = range(len(message.chunks))
            damaged = {None: (), "read": chunks, "nan": chunks[-1:]}[fault]
            results = self.stages[index].run(message, damaged)
            queued.results = [
                own if own == other else [GARBAGE] * len(own)
                for own, other in zip(results, queued.results or results, strict=True)
            ]
            queued.damaged += tuple(damaged)
            if fault == "read":
                message = BatchFailed("a read failed")
        if index + 1 < len(self.stages):
            self.stages[index + 1].receive(message, queued.results, queued.damaged)
        else:
            self.dispatcher.absorb(over_link(self._result(message, queued), self.plan.links[-1]), ())
        self.feed()

    def drain(self):
        self.feed()
        for _ in range(100_000):
            if not self.occupied:
                return
            self.step(self.occupied[-1])
        raise AssertionError("livelock")

    def _check_blocks_in_flight(self):
        """Checks that whatever a row in flight can see is still held."""
        pools, window = self.dispatcher._scheduler.tables.pools, self.plan.window
        loose = {group: {*pool.free, *pool.idle} for group, pool in pools.items()}
        for queued in (queued for stage in self.stages for queued in stage.queue):
            for _, start, tables, *_ in queued.chunks:
                for group, table in tables.items():
                    first = window.first_visible(start) // BLOCK_TOKENS if group == WINDOWED else 0
                    assert loose[group].isdisjoint(table[first:])

    def _result(self, batch, queued):
        if isinstance(batch, BatchFailed):
            return batch
        times = [StageTimes(0.0, 0.0, 0.001, 0.001, 0.0, 0.0)] * len(self.stages)
        if batch.skipped:
            return BatchSkipped(times, batch.report)
        rows = [result for chunk in queued.results for result in chunk]
        positions = [chunk.start + n for chunk in batch.chunks for n in range(len(chunk.tokens))]
        assert all(each.position == positions[each.row] + 1 for each in batch.sample_requests)
        samples = [Sample(rows[each.row] % VOCABULARY, rows[each.row], []) for each in batch.sample_requests]
        self.stages[-1].discards.check_drafts(batch, queued.mark, samples)
        rated = [
            [PromptToken(rows[each.first_row + n], []) for n in range(len(each.tokens))]
            for each in batch.prompt_logprob_requests
        ]
        return BatchResult(samples, rated, queued.damaged, times, batch.report)


class Client:
    def __init__(self, dispatcher, prompt, max_tokens, **request):
        self.prompt, self.events, self.prefills = prompt, [], []
        request = Request(prompt=prompt, max_tokens=max_tokens, **request)
        self.state = RequestState(request, self.events.append, self.prefills.append)
        dispatcher.add(self.state)

    @property
    def error(self):
        return next((str(event) for event in self.events if isinstance(event, PipelineError)), None)

    @property
    def tokens(self):
        return self.events[:-1] if self.error else self.events

    @property
    def text(self):
        return self.prompt + [token.id for token in self.tokens]

    def check(self, plan):
        results = true_results(plan, self.text)
        assert [token.logprob for token in self.tokens] == results[len(self.prompt) - 1 : -1]
        assert not any(token.finish for token in self.tokens[:-1])
        assert len(self.prefills) == 1 if self.tokens else len(self.prefills) <= 1
        if self.prefills and self.state.request.prompt_logprobs is not None:
            assert [each.logprob for each in self.prefills[0].logprobs] == results[: len(self.prompt) - 1]


def modelled(base, files=None, **sizes):
    return ModelledPipeline(Dispatcher(modelled_plan(base, **sizes)), files)


def ask(pipeline, prompt, max_tokens=3, **request):
    client = Client(pipeline.dispatcher, prompt, max_tokens, **request)
    pipeline.drain()
    client.check(pipeline.plan)
    return client


def text(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def shapes(batches):
    return [[(chunk.start, len(chunk.tokens)) for chunk in batch.chunks] for batch in batches]
