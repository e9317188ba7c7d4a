"""This makes the message for a batch, and remembers what its result will hold."""

import time
from collections.abc import Mapping, Reversible
from dataclasses import dataclass, field

from pipe.engine.request_state import RequestState
from pipe.engine.speculation.speculator import draft_sample_requests
from pipe.protocol.messages import MicroBatch
from pipe.scheduler.sequence import Batch, Sequence


@dataclass(slots=True)
class InFlightBatch:
    """This remembers whose each part of a micro-batch's result will be."""

    batch: Batch
    overlapped: bool  # another was in flight when it left
    time: float = field(default_factory=time.monotonic)
    finishing: list[Sequence] = field(default_factory=list)  # whose last row it holds, with no drafts
    sampled: list[Sequence] = field(default_factory=list)  # those of them that want a token
    wants_logprobs: list[Sequence] = field(default_factory=list)  # of their prompts
    drafted: dict[Sequence, int] = field(default_factory=dict)  # so many samples each, after `sampled`

    @property
    def is_rejected(self) -> bool:
        chunks = self.batch.draft_chunks
        return len(chunks) == len(self.batch.chunks) and all(chunk.rejected for chunk in chunks.values())


def make_micro_batch(
    sent: InFlightBatch, states: Mapping[Sequence, RequestState], in_flight: Reversible[InFlightBatch]
) -> MicroBatch:
    """Returns the message for `sent`, which it fills in and which is not yet `in_flight`."""
    batch = sent.batch
    samples, draft_samples, prompt_logprobs, rows = [], [], [], 0
    for index, (sequence, chunk) in enumerate(zip(batch.sequences, batch.chunks, strict=True)):
        state = states[sequence]
        if index >= batch.decodes and (request := state.prompt_logprob_request(chunk, rows)):
            prompt_logprobs.append(request)
            sent.wants_logprobs.append(sequence)
        rows += len(chunk.tokens)
        if sequence in batch.draft_chunks:
            draft_samples += (own := draft_sample_requests(state, sequence.drafts, rows, len(chunk.tokens)))
            sent.drafted[sequence] = len(own)
        elif sequence.fed == len(sequence.tokens):
            sent.finishing.append(sequence)
            if state.request.max_tokens != 0:
                samples.append(state.sample_request(rows - 1))
                sent.sampled.append(sequence)
    hints = _discard_hints(batch, in_flight) if sent.overlapped else (False, 0)
    samples += draft_samples
    return MicroBatch(batch.chunks, batch.copies, samples, prompt_logprobs, *hints, False, batch.transfers)


def _discard_hints(batch: Batch, in_flight: Reversible[InFlightBatch]) -> tuple[bool, int]:
    """Returns a micro-batch's `follows` and `rejected_before`."""
    rejected = 0
    for earlier in reversed(in_flight):
        if not earlier.is_rejected:
            is_lone_draft = bool(batch.draft_chunks) and len(batch.chunks) == 1
            return is_lone_draft and not rejected and earlier.batch.sequences == batch.sequences, rejected
        rejected += 1
    return False, rejected
