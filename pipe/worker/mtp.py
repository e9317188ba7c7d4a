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

_LEAST_CONFIDENCE = 0.4  # to go on from a draft
_MOST_DEFERRED = BLOCK_TOKENS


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
        self._deferred: Chunk | None = None  # its inputs are in place
        self.state = JoinedStores(backend, self._carried)

    def follow(self, batch: MicroBatch, hidden: Rows, result: BatchResult) -> BatchResult:
        """Takes the model's hidden states of a micro-batch, and adds the wanted drafts to its result."""
        if not self._continues(batch.chunks):
            self.catch_up()
        chunks, drafting = self._gather(batch, hidden, result)
        # While nothing is drafted, a lone stream's rows share one reading of the head's weights.
        if not drafting and len(chunks) == 1 and len(chunks[0].tokens) < _MOST_DEFERRED:
            self._deferred = chunks[0]
            return result
        streams = self._run(chunks) if chunks else []
        chains, began = [each.chain for each in drafting], time.perf_counter()
        while drafting and (drafting := self._draft(drafting, streams)):
            self._of_model[: len(drafting)] = 0
            try:
                streams = self._run([each.chunk for each in drafting])
            finally:
                self._own[: len(drafting)] = 0
        return result._replace(chains=chains, draft_seconds=time.perf_counter() - began) if chains else result

    def catch_up(self) -> None:
        """Runs any deferred rows. That must come before a block is copied or parked."""
        if chunk := self._deferred:
            self._deferred = None
            self._run([chunk])

    def close(self) -> None:
        self._backend.close()

    def _continues(self, chunks: Sequence[Chunk]) -> bool:
        """Says whether a micro-batch can join the deferred rows."""
        if not (earlier := self._deferred) or len(chunks) > 1:
            return False
        fits = len(earlier.tokens) + len(chunks[0].tokens) < len(self._own)
        return fits and (chunks[0].start, chunks[0].tables) == (earlier.stop, earlier.tables)

    def _gather(
        self, batch: MicroBatch, hidden: Rows, result: BatchResult
    ) -> tuple[list[Chunk], list[_Drafting]]:
        """Returns the head's chunks, with their inputs in place, and the chains that start after them."""
        earlier, self._deferred = self._deferred.tokens if self._deferred else [], None
        chunks, drafting, rows = list[Chunk](), list[_Drafting](), len(earlier)
        for index, (chunk, own, request, token) in enumerate(_verified(batch, hidden, result)):
            stop, wanted = chunk.start + len(own), batch.drafts_wanted[index] if batch.drafts_wanted else 0
            wanted = min(wanted, _room(chunk) - stop)
            drafts = wanted > 0 and token != NO_TOKEN and len(drafting) < self._plan.capacity.head_rows
            tokens = [*chunk.tokens[: len(own)], *[token] * drafts]
            inputs = own[: len(tokens) - 1]
            if (carried := self._carried.before(chunk)) is None:
                del tokens[0]  # this is a cached prefix's last token again, whose KV the head still has
            else:
                self._of_model[rows], rows = carried, rows + 1
            self._of_model[rows : (rows := rows + len(inputs))] = inputs
            self._carried.keep(chunk, own)
            if tokens := earlier + tokens:
                chunks.append(_continuing(chunk, stop + drafts - len(tokens), tokens))
            if drafts and request:
                drafting.append(
                    _Drafting(DraftChain(index, stop + 1, [], []), wanted, chunks[-1], rows - 1, request)
                )
        return chunks, drafting

    def _run(self, chunks: Sequence[Chunk]) -> list[Rows]:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        return forward(self._backend, chunks, [self._of_model[:rows], self._own[:rows]])

    def _draft(self, drafting: Sequence[_Drafting], streams: Sequence[Rows]) -> list[_Drafting]:
        """Adds a draft to each chain. Returns those that go on, with their next inputs in place."""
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
            if len(chain.tokens) < each.wanted and confidence >= _LEAST_CONFIDENCE:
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
