"""These stages have no tensors, and these clients send requests to a dispatcher over them.

A row's result is a hash of all the state that it sees, so any wrong state changes the answer.
"""

import random
from collections import deque
from dataclasses import replace

import msgpack

from pipe.engine.dispatcher import Dispatcher
from pipe.engine.request_state import RequestState
from pipe.errors import PipelineError
from pipe.planning.plan import SpeculationPlan
from pipe.program.batch import (
    BLOCK_TOKENS,
    DROPPED,
    FULL,
    RECURRENT,
    WINDOWED,
    Capacity,
    Window,
    blocks_for,
    window_blocks,
)
from pipe.protocol.messages import Sample
from pipe.protocol.request import Request
from pipe.protocol.sizes import size_links
from pipe.worker.interleaver import Discards

VOCABULARY = 5
GARBAGE = -7


KINDS = {
    "full": {},
    "sliding": {"window": Window(50, chunked=False)},
    "chunked": {"window": Window(40, chunked=True)},
    "recurrent": {"snapshots": 2},
}


def modelled_plan(plan, *, stages=2, context=256, parallel=4, chunk=16, window=None, snapshots=None, rows=0):
    """`snapshots`, if not None, adds recurrent state. `rows` allows drafts, in micro-batches of so many."""
    spare = stages + 1 if rows and snapshots is not None else 0
    kv_blocks = blocks_for(context)
    windowed = window_blocks(window, kv_blocks, parallel, chunk) if window else 0
    capacity = Capacity(chunk, 16, kv_blocks, parallel, windowed, (snapshots or 0) + spare)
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
        speculation=SpeculationPlan(min(rows, chunk), spare_states=spare) if rows else None,
    )


def row_result(full, windowed, recurrent, token):
    return hash((tuple(full), tuple(windowed), recurrent, token)) % 2**48


def true_results(plan, tokens, more=0):
    """Of the tokens, and of so many `more` that they lead to."""
    results = []
    for position in range(len(tokens) + more):
        token = tokens[position] if position < len(tokens) else results[-1] % VOCABULARY
        windowed = results[plan.window.first_visible(position) :] if plan.window else ()
        recurrent = results[-1] if results and RECURRENT in plan.state_groups else 0
        results.append(row_result(results, windowed, recurrent, token))
    return results


class KnownDrafts:
    """In place of a job's lookup: the drafts are given for every position."""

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


def over_link(header, link):
    packed = msgpack.packb(header)
    assert len(packed) <= link.header_bytes
    return msgpack.unpackb(packed)


class ModelledStage:
    def __init__(self, plan):
        self.plan, self.queue, self.discards = plan, deque(), Discards(plan.links[0].slots)
        self.blocks = {
            group: [[GARBAGE] * BLOCK_TOKENS for _ in range(plan.capacity.blocks(group))]
            for group in plan.state_groups
        }

    def receive(self, header):
        self.discards.admit(header)
        self.queue.append(header)

    def run(self, header, damaged=()):
        """Each chunk's results. Those whose numbers are in `damaged` write garbage."""
        for group, source, target in header["copies"]:
            self.blocks[group][target] = self.blocks[group][source].copy()
        chunks = () if "skipped" in header else header["chunks"]
        return [self._chunk(*chunk, index in damaged) for index, chunk in enumerate(chunks)]

    def _chunk(self, tokens, start, tables, damaged):
        window, results = self.plan.window, []
        assert len(tables[FULL]) == blocks_for(start + len(tokens))
        for position, token in enumerate(tokens, start):
            full = self._read(FULL, tables, 0, position)
            windowed = (
                self._read(WINDOWED, tables, window.first_visible(position), position) if window else ()
            )
            state = self.blocks[RECURRENT][tables[RECURRENT][0]] if RECURRENT in self.blocks else None
            result = row_result(full, windowed, state[0] if state and position else 0, token)
            results.append(GARBAGE if damaged else result)
            for group in self.blocks:
                index, slot = (0, 0) if group == RECURRENT else divmod(position, BLOCK_TOKENS)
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

    def __init__(self, dispatcher):
        self.dispatcher, self.plan = dispatcher, dispatcher.plan
        self.stages = [ModelledStage(self.plan) for _ in self.plan.stages]
        self.sent, self.skipped = [], 0

    @property
    def occupied(self):
        return [index for index, stage in enumerate(self.stages) if stage.queue]

    def feed(self):
        for header in self.dispatcher.headers():
            assert sum(len(chunk.tokens) for chunk in header["chunks"]) <= self.plan.capacity.tokens
            self.sent.append(over_link(header, self.plan.links[0]))
            self.stages[0].receive(self.sent[-1].copy())
        assert sum(len(stage.queue) for stage in self.stages) <= self.plan.links[0].slots
        self._check_blocks_in_flight()
        while self.dispatcher.outbox:
            self.dispatcher.outbox.popleft()()

    def step(self, index, fault=None):
        """One stage takes one micro-batch. A fault is "spoiled", or "nan" in the batch's last chunk."""
        header = self.stages[index].queue.popleft()
        if "skipped" in header and "spoiled" not in header:
            self.stages[index].run(header)
            self.skipped += 1
        elif "spoiled" not in header:
            chunks = range(len(header["chunks"]))
            damaged = {None: (), "spoiled": chunks, "nan": chunks[-1:]}[fault]
            results = self.stages[index].run(header, damaged)
            earlier = header.get("results", results)
            header["results"] = [
                own if own == other else [GARBAGE] * len(own)
                for own, other in zip(results, earlier, strict=True)
            ]
            header["not_finite"] = [*header.get("not_finite", ()), *damaged]
            if fault == "spoiled":
                header = {"spoiled": "a read failed"}
        if index + 1 < len(self.stages):
            self.stages[index + 1].receive(header.copy())
        else:
            self.dispatcher.absorb(over_link(self._result(header), self.plan.links[-1]), ())
        self.feed()

    def drain(self):
        self.feed()
        while self.occupied:
            self.step(self.occupied[-1])

    def _check_blocks_in_flight(self):
        """Whatever a row in flight can see is still held."""
        pools, window = self.dispatcher._scheduler.tables.pools, self.plan.window
        loose = {group: {*pool.free, *pool.idle} for group, pool in pools.items()}
        for header in (header for stage in self.stages for header in stage.queue):
            for _, start, tables in header.get("chunks", ()):
                for group, table in tables.items():
                    first = window.first_visible(start) // BLOCK_TOKENS if group == WINDOWED else 0
                    assert loose[group].isdisjoint(table[first:])

    def _result(self, header):
        if "spoiled" in header:
            return header
        times = [(0.0, 0.0, 0.001, 0.001, 0.0, 0.0)] * len(self.stages)
        if "skipped" in header:
            return {"skipped": True, "times": times}
        rows = [result for chunk in header["results"] for result in chunk]
        positions = [start + n for tokens, start, _ in header["chunks"] for n in range(len(tokens))]
        assert all(position == positions[row] + 1 for row, position, *_ in header["scores"])
        picks = [Sample(rows[row] % VOCABULARY, rows[row], []) for row, *_ in header["scores"]]
        self.stages[-1].discards.judge(header, picks)
        return {
            "picks": picks,
            "echoes": [
                [(rows[first + n], []) for n in range(len(tokens))] for first, tokens, _ in header["echoes"]
            ],
            "not_finite": header["not_finite"],
            "times": times,
        }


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


def modelled(base, **sizes):
    return ModelledPipeline(Dispatcher(modelled_plan(base, **sizes), lambda state, token: None))


def ask(pipeline, prompt, max_tokens=3, **request):
    client = Client(pipeline.dispatcher, prompt, max_tokens, **request)
    pipeline.drain()
    client.check(pipeline.plan)
    return client


def text(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def shapes(headers):
    return [[(start, len(tokens)) for tokens, start, _ in header["chunks"]] for header in headers]
