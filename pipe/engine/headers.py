"""From a micro-batch to its header, and to the record by which its result is read."""

import time
from collections.abc import Mapping, Reversible
from dataclasses import dataclass, field

from pipe.engine.request_state import Job
from pipe.scheduler.sequence import Batch, Sequence
from pipe.transport.link import Header
from pipe.worker.sampler import Score


@dataclass(slots=True)
class Sent:
    batch: Batch
    overlapped: bool  # another was in flight when it left
    time: float = field(default_factory=time.monotonic)
    finishing: list[Sequence] = field(default_factory=list)  # whose last row it holds, with no drafts
    scored: list[Sequence] = field(default_factory=list)
    echoed: list[Sequence] = field(default_factory=list)
    guessed: dict[Sequence, int] = field(default_factory=dict)  # so many picks each, after those of `scored`

    @property
    def is_void(self) -> bool:
        guesses = self.batch.guesses
        return len(guesses) == len(self.batch.chunks) and all(guess.void for guess in guesses.values())


def make_header(sent: Sent, jobs: Mapping[Sequence, Job], in_flight: Reversible[Sent]) -> Header:
    """Fills in `sent`, which is not yet `in_flight`."""
    batch = sent.batch
    scores, draft_scores, echoes, rows = [], [], [], 0
    for index, (sequence, chunk) in enumerate(zip(batch.sequences, batch.chunks, strict=True)):
        job = jobs[sequence]
        if index >= batch.decodes and (echo := job.echo(chunk, rows)):
            echoes.append(echo)
            sent.echoed.append(sequence)
        rows += len(chunk.tokens)
        if sequence in batch.guesses:
            draft_scores += (own := _draft_scores(job, sequence, rows, len(chunk.tokens)))
            sent.guessed[sequence] = len(own)
        elif sequence.fed == len(sequence.tokens):
            sent.finishing.append(sequence)
            if job.request.max_tokens != 0:
                scores.append(job.score(rows - 1))
                sent.scored.append(sequence)
    header = {
        "chunks": batch.chunks,
        "copies": batch.copies,
        "scores": scores + draft_scores,
        "echoes": echoes,
        "times": [],
    }
    return header | _hints(batch, in_flight) if sent.overlapped else header


def _draft_scores(job: Job, sequence: Sequence, stop_row: int, rows: int) -> list[Score]:
    """For a chunk's drafts, and for its last known token if it has any."""
    drafts = sequence.drafts
    first = job.score(stop_row - 1 - len(drafts))
    return [
        job.score_after(first, drafts[:count])
        for count in range(max(len(drafts) + 1 - rows, 0), len(drafts) + 1)
    ]


def _hints(batch: Batch, in_flight: Reversible[Sent]) -> Header:
    """Those that `Discards` reads."""
    voids = 0
    for earlier in reversed(in_flight):
        if earlier.is_void:
            voids += 1
        elif (
            not voids
            and batch.guesses
            and len(batch.chunks) == 1
            and earlier.batch.sequences == batch.sequences
        ):
            return {"follows": True}
        else:
            break
    return {"voids": voids} if voids else {}
