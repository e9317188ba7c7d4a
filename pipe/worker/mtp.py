"""The last stage runs the MTP head after each micro-batch: to fill its KV cache, and to draft.

The head is a program of its own, on a second back end. Its state lies in the same blocks as the model's.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from pipe.backends.backend import Backend, JoinedStores, Rows, forward
from pipe.formats.io.direct import Bytes, aligned_bytes
from pipe.planning.plan import MtpPlan
from pipe.program.batch import BLOCK_TOKENS, RECURRENT, Chunk, StateCopy
from pipe.program.program import Program
from pipe.protocol.messages import NO_TOKEN, BatchResult, DraftChain, MicroBatch, SampleRequest
from pipe.worker.sampler import sample_draft

LEAST_CONFIDENCE = 0.4  # to go on from a draft


class CarriedRows:
    """This keeps the model's latest hidden states, since the head pairs each with the token after it.

    A block of recurrent state has a ring of them, for rollbacks. Without those, a KV block has its latest.
    """

    def __init__(self, plan: MtpPlan, width: int) -> None:
        self._group, self._entries = plan.carried_group, plan.carried_rows
        # Each ends with the position that follows it.
        self._rows = np.zeros((plan.capacity.blocks(self._group), self._entries, width + 1), np.float32)

    def before(self, chunk: Chunk) -> Rows | None:
        """Returns the row before a chunk's first, unless a later one has taken its place."""
        if not chunk.start:
            return np.zeros_like(self._rows[0, 0, :-1])
        entry = self._entry(chunk, chunk.start - 1)
        return entry[:-1] if entry[-1] == chunk.start else None

    def keep(self, chunk: Chunk, rows: Rows) -> None:
        """Takes the first `rows` of a chunk."""
        stop = chunk.start + len(rows)
        if self._group == RECURRENT:
            positions = [*range(max(chunk.start, stop - self._entries), stop)]
        else:
            positions = [*range(chunk.start | BLOCK_TOKENS - 1, stop - 1, BLOCK_TOKENS), stop - 1]
        for position in positions:
            entry = self._entry(chunk, position)
            entry[:-1], entry[-1] = rows[position - chunk.start], position + 1

    def copy_state(self, copy: StateCopy) -> None:
        self._block(copy.group, copy.target)[...] = self._block(copy.group, copy.source)

    def block_bytes(self, group: str) -> int:
        return self._block(group, 0).size

    def read_state(self, group: str, block: int, out: Bytes) -> None:
        out[...] = self._block(group, block)

    def write_state(self, group: str, block: int, content: Bytes) -> None:
        self._block(group, block)[...] = content

    def _block(self, group: str, block: int) -> Bytes:
        return (self._rows[block] if group == self._group else self._rows[:0]).reshape(-1).view(np.uint8)

    def _entry(self, chunk: Chunk, position: int) -> Rows:
        block = chunk.tables[self._group][0 if self._group == RECURRENT else position // BLOCK_TOKENS]
        return self._rows[block, position % self._entries]


@dataclass
class _Drafting:
    """This is a chain of drafts while it grows."""

    chain: DraftChain
    wanted: int
    chunk: Chunk  # the latest that the head has run
    row: int  # its last
    request: SampleRequest  # that gave the chunk's last token


class MtpHead:
    """This runs a loaded head. `state` is its part of the stage's blocks."""

    def __init__(self, backend: Backend, program: Program, plan: MtpPlan) -> None:
        self._backend, self._plan = backend, plan
        widths, rows = [value.width for value in program.body.inputs], plan.capacity.micro_batch_tokens
        memory = aligned_bytes(4 * rows * sum(widths))
        backend.expect_traffic(memory.data)
        parts = np.split(memory.view(np.float32), [rows * widths[0]])
        self._of_model, self._own = (part.reshape(rows, -1) for part in parts)
        self._carried = CarriedRows(plan, widths[0])
        self.state = JoinedStores(backend, self._carried)

    def follow(self, batch: MicroBatch, hidden: Rows, result: BatchResult) -> BatchResult:
        """Takes the model's hidden states of a micro-batch, and adds the wanted drafts to its result."""
        chunks, drafting, rows = [], list[_Drafting](), 0
        for index, (chunk, own, request, token) in enumerate(_verified(batch, hidden, result)):
            carried, tokens = self._carried.before(chunk), chunk.tokens[: len(own)]
            stop, wanted = chunk.start + len(own), batch.drafts_wanted[index] if batch.drafts_wanted else 0
            wanted = min(wanted, _room(chunk) - stop) if token != NO_TOKEN else 0
            drafts = wanted > 0 and len(drafting) < self._plan.capacity.head_rows
            # Without the row, this is a cached prefix's last token again, whose KV the head still has.
            skipped, tokens = carried is None, [*tokens, token] if drafts else tokens
            if carried is not None:
                self._of_model[rows], rows = carried, rows + 1
            self._of_model[rows : (rows := rows + len(tokens) - 1)] = own[: len(tokens) - 1]
            self._carried.keep(chunk, own)
            if tokens[skipped:]:
                chunks.append(_continuing(chunk, chunk.start + skipped, tokens[skipped:]))
            if drafts and request:
                drafting.append(
                    _Drafting(DraftChain(index, stop + 1, [], []), wanted, chunks[-1], rows - 1, request)
                )
        if not chunks:
            return result
        streams = forward(self._backend, chunks, [self._of_model[:rows], self._own[:rows]])
        chains, began = [each.chain for each in drafting], time.perf_counter()
        while drafting := self._draft(drafting, streams):
            rows = len(drafting)
            self._of_model[:rows] = 0
            try:
                streams = forward(
                    self._backend,
                    [each.chunk for each in drafting],
                    [self._of_model[:rows], self._own[:rows]],
                )
            finally:
                self._own[:rows] = 0
        return result._replace(chains=chains, draft_seconds=time.perf_counter() - began) if chains else result

    def close(self) -> None:
        self._backend.close()

    def _draft(self, drafting: Sequence[_Drafting], streams: Sequence[Rows]) -> list[_Drafting]:
        """Adds a draft to each chain. Returns those that go on, with their next inputs in place."""
        if not drafting:
            return []
        rows, scored, going = [each.row for each in drafting], self._backend.scored(0), list[_Drafting]()
        outputs = (
            self._backend.logits([stream[rows] for stream in streams]) if scored is None else scored[rows]
        )
        for each, output in zip(drafting, outputs, strict=True):
            chain, logits = each.chain, output[: self._plan.vocabulary]
            if not (draft := sample_draft(logits, each.request, each.chunk.tokens[-1])):
                continue
            each.request, token, confidence = draft
            chain.tokens.append(token)
            chain.confidences.append(confidence)
            if len(chain.tokens) < each.wanted and confidence >= LEAST_CONFIDENCE:
                each.row, each.chunk = len(going), _continuing(each.chunk, each.chunk.stop, [token])
                self._own[each.row] = output[self._plan.vocabulary :]
                going.append(each)
        return going


def _verified(
    batch: MicroBatch, hidden: Rows, result: BatchResult
) -> Iterator[tuple[Chunk, Rows, SampleRequest | None, int]]:
    """Yields each chunk with its rows up to any wrong draft, and the token that follows, with its request."""
    sampled = sorted(zip(batch.sample_requests, result.samples, strict=True), key=lambda pair: -pair[0].row)
    for chunk, end in zip(batch.chunks, accumulate(len(chunk.tokens) for chunk in batch.chunks), strict=True):
        first, stop, last, following = end - len(chunk.tokens), end, None, NO_TOKEN
        while sampled and sampled[-1][0].row < end:
            request, sample = sampled.pop()
            token, next_row = sample.token if sample else NO_TOKEN, request.row + 1
            if not last and (next_row == end or token != chunk.tokens[next_row - first]):
                stop, last, following = next_row, request, token
        yield chunk, hidden[first:stop], last, following


def _room(chunk: Chunk) -> int:
    """Returns the position at which a chunk's block tables end."""
    return BLOCK_TOKENS * min(len(table) for group, table in chunk.tables.items() if group != RECURRENT)


def _continuing(chunk: Chunk, start: int, tokens: list[int]) -> Chunk:
    """Returns other tokens of the same sequence, which can roll back to the same position."""
    return Chunk(tokens, start, chunk.tables, (), start + len(tokens) - (chunk.stop - chunk.tentative))
