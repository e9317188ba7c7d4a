"""The scheduler adds drafts to micro-batches here, and takes a sequence back when one is wrong.

Stages take micro-batches in order, so wrong KV is simply written over. Recurrent state keeps what it needs
to start again at any tentative row.
"""

from collections.abc import Mapping

from pipe.program.batch import TOKENS_BEFORE, Chunk, blocks_for, tokens_before
from pipe.protocol.sizes import TABLE_BYTES_PER_BLOCK
from pipe.scheduler.block_tables import StateTables
from pipe.scheduler.sequence import Batch, DraftChunk, Sequence

Drafts = Mapping[Sequence, list[int]]  # for each sequence, the tokens that may follow all that it has


class DraftChunks:
    """This tracks the chunks in flight that hold drafts."""

    def __init__(self, tables: StateTables, rows: int, header_bytes: int, most_tentative: int) -> None:
        """Takes the most `rows` and `header_bytes` that a micro-batch with drafts may have."""
        self.rejected = 0  # in flight
        self._tables, self._rows, self._header_bytes = tables, rows, header_bytes
        self._most_tentative = most_tentative

    def add(self, batch: Batch, drafts: Drafts) -> None:
        """Lengthens a batch's decodes. An empty one gets the drafts of a sequence that is all in flight."""
        for index, sequence in enumerate(batch.sequences):
            if sequence in drafts and (
                chunk := self._draft_chunk(batch, sequence, batch.chunks[index].start, drafts)
            ):
                batch.chunks[index] = chunk
        for sequence in drafts:
            if batch.chunks:
                return
            follows = sequence.fed >= len(sequence.tokens)
            if follows and (chunk := self._draft_chunk(batch, sequence, sequence.fed, drafts)):
                batch.sequences, batch.chunks, batch.decodes = [sequence], [chunk], 1

    def retire(self, sequence: Sequence, stop: int) -> None:
        """Retires a sequence's oldest draft chunk, whose right drafts are among its tokens by now."""
        draft_chunk = sequence.draft_chunks[0]
        if not draft_chunk.rejected:
            if stop > len(sequence.tokens):
                self.rewind(sequence)
            sequence.done = min(stop, len(sequence.tokens))
            sequence.fed = max(sequence.fed, sequence.done)
        del sequence.draft_chunks[0]
        self.rejected -= draft_chunk.rejected
        for group, block in draft_chunk.blocks:
            self._tables.pools[group].release(block)

    def rewind(self, sequence: Sequence) -> None:
        """Rejects all its draft chunks. The blocks that only they use are released when the last is back."""
        if not (live := [draft_chunk for draft_chunk in sequence.draft_chunks if not draft_chunk.rejected]):
            return
        for draft_chunk in live:
            draft_chunk.rejected = True
        self.rejected += len(live)
        live[-1].blocks += self._tables.shrink(sequence, len(sequence.tokens))
        sequence.fed, sequence.drafts = live[0].start, []

    def _draft_chunk(self, batch: Batch, sequence: Sequence, start: int, drafts: Drafts) -> Chunk | None:
        """Returns a chunk from `start` on, with as many drafts as fit. They never cost another its blocks."""
        fed, offered = sequence.fed, drafts[sequence]
        tables_bytes = blocks_for(fed + len(offered)) * TABLE_BYTES_PER_BLOCK
        fitting = (self._header_bytes - batch.header_bytes - tables_bytes) // max(
            sequence.sample_request_bytes, 1
        )
        settled = next((each.start for each in sequence.draft_chunks if not each.rejected), start)
        count = min(
            len(offered), self._rows - batch.decode_rows, fitting, self._most_tentative - (fed - settled)
        )
        if count < 1 or not sequence.running or self._tables.short_group(sequence, fed + count):
            return None
        draft_chunk = DraftChunk(start)
        self._tables.grow(sequence, fed + count)
        sequence.draft_chunks.append(draft_chunk)
        sequence.drafts += offered[:count]
        sequence.fed += count
        batch.draft_chunks[sequence] = draft_chunk
        batch.decode_rows += count
        batch.header_bytes += tables_bytes + count * sequence.sample_request_bytes
        before = [*tokens_before(sequence.tokens, start), *sequence.drafts[:-count]]
        tokens = sequence.tokens[start:] + offered[:count]
        return Chunk(tokens, start, sequence.tables, before[-TOKENS_BEFORE:], sequence.fed - settled)
