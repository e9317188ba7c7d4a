"""The speculator chooses the drafts that the scheduler is offered, and verifies them when they return."""

from collections.abc import Mapping
from functools import partial
from itertools import takewhile

from pipe.engine.request_state import RequestState
from pipe.engine.speculation.mtp import MtpProposer
from pipe.engine.speculation.policy import (
    PLAIN,
    Room,
    RowCosts,
    best_stride,
    planned_factor,
    planned_seconds,
    row_counts,
)
from pipe.engine.speculation.proposers import Proposer
from pipe.planning.plan import Plan
from pipe.protocol.messages import BatchResult, BatchTiming, DraftChain, Sample, SampleRequest
from pipe.scheduler.draft_chunks import Drafts
from pipe.scheduler.sequence import Sequence
from pipe.units import ceil_div


class Speculator:
    """This runs speculative decoding for one plan. The policy decides how many proposed tokens to send."""

    def __init__(self, plan: Plan, proposers: list[Proposer]) -> None:
        assert plan.speculation
        self._plan, self._rows, self._least = plan, plan.speculation.rows, plan.speculation.least_drafts
        self._costs = RowCosts(partial(planned_factor, plan), len(plan.stages), plan.stages_by_pool)
        self._mtp = MtpProposer(plan.mtp.draft_seconds) if plan.mtp else None
        self._others, self._proposers = proposers, [*proposers, *filter(None, [self._mtp])]

    def prepare(self, scheduled: Mapping[Sequence, RequestState]) -> None:
        """Lets the proposers start work, before micro-batches are made."""
        lone = _lone_request(scheduled)
        for proposer in self._proposers:
            proposer.prepare(lone)

    def offer(self, scheduled: Mapping[Sequence, RequestState], streams: int, micro_batches: int) -> Drafts:
        """Returns drafts for the next micro-batch, while `streams` sequences decode and none prefills."""
        if not (room := self._room(streams, micro_batches)):
            return {}
        running = (
            (sequence, state)
            for sequence, state in scheduled.items()
            if sequence.running and state.speculates
        )
        return {
            sequence: drafts for sequence, state in running if (drafts := self._drafts(sequence, state, room))
        }

    def order(self, state: RequestState, streams: int, micro_batches: int) -> int:
        """Returns how many drafts the MTP head is to make after a request's next token."""
        if not (self._mtp and state.speculates and (room := self._room(streams, micro_batches))):
            return 0

        def worth_drafting(chance: float, seconds: float) -> int:
            share = seconds / (self._costs.plain_seconds or planned_seconds(self._plan, 1))
            return best_stride(chance, self._costs, room._replace(drafting=share)).drafts

        proposals = (proposer.propose(state, 1) for proposer in self._others)
        return self._mtp.order(
            max((each.chance for each in proposals if each.tokens), default=0), worth_drafting
        )

    def receive(self, state: RequestState, chain: DraftChain) -> None:
        assert self._mtp
        self._mtp.receive(state, chain)

    def observe(
        self,
        timing: BatchTiming,
        result: BatchResult,
        overlapped: bool,
        scheduled: Mapping[Sequence, RequestState],
    ) -> None:
        """Learns from a micro-batch's times, after its tokens have been handed out."""
        if not timing.prompt_tokens and timing.decode_tokens <= self._rows:
            self._costs.observe(timing, overlapped, result.draft_seconds)
        if self._mtp and result.chains:
            self._mtp.time(result.chains, result.draft_seconds)
        lone = _lone_request(scheduled)
        for proposer in self._proposers:
            proposer.observe(timing, lone)

    def _room(self, streams: int, micro_batches: int) -> Room | None:
        if not streams:
            return None
        used = min(streams, micro_batches)
        sharing = ceil_div(streams, used)
        rows = min(self._rows // sharing, self._plan.most_tentative)
        chunks = max(min(micro_batches, self._plan.workers) // streams, 1)
        # Only a chunk behind another can be all drafts.
        if rows < (least := self._least + (self._least > 1 or chunks == 1)):
            return None
        return Room(row_counts(least, rows), chunks, sharing, used, self._plan.most_tentative)

    def _drafts(self, sequence: Sequence, state: RequestState, room: Room) -> list[int]:
        tokens, sent = state.tokens, sequence.drafts
        if state.awaits_mask or (in_flight := _live_chunks(sequence)) >= room.chunks:
            return []
        proposals = [proposer.propose(state, len(sent) + room.rows[-1]) for proposer in self._proposers]
        usable = [
            each for each in proposals if len(each.tokens) > len(sent) and each.tokens[: len(sent)] == sent
        ]
        if not usable:
            return []
        chance, expected = max(usable)
        stride = best_stride(chance, self._costs, room)
        if stride == PLAIN or in_flight >= stride.chunks:
            return []
        left = state.most_fed(self._plan.context) - len(tokens) - len(sent)
        count = min(stride.rows - max(len(tokens) - sequence.fed, 0), left)
        drafts = expected[len(sent) : len(sent) + max(count, 0)]
        # No draft may end the answer, so that only the last token of a chunk can.
        drafts = list(takewhile(lambda token: token not in state.request.stop_tokens, drafts))
        if state.masks and drafts:
            drafts = state.masks.foresee(sent, drafts)
        return drafts if len(drafts) >= self._least else []


def draft_sample_requests(
    state: RequestState, drafts: list[int], stop_row: int, rows: int
) -> list[SampleRequest]:
    """Returns the requests that check a chunk of so many `rows`, which ends with the last of the `drafts`.

    There is one for each of its drafts, and one for its last known token if it has any.
    """
    first = state.sample_request(stop_row - 1 - len(drafts))
    return [
        state.sample_request_after(first, drafts[:count])
        for count in range(max(len(drafts) + 1 - rows, 0), len(drafts) + 1)
    ]


def verify(drafts: list[int], samples: list[Sample | None]) -> list[Sample]:
    """Returns the samples of a chunk that hold: those that confirm drafts, and the one after them.

    Returns none if some logits were not numbers, for which a wrong draft alone may be to blame.
    """
    sound = [sample for sample in samples if sample]
    if len(sound) < len(samples):
        return []
    right = 0
    while right < min(len(sound) - 1, len(drafts)) and sound[right].token == drafts[right]:
        right += 1
    return sound[: right + 1]


def _lone_request(scheduled: Mapping[Sequence, RequestState]) -> RequestState | None:
    state = next(iter(scheduled.values())) if len(scheduled) == 1 else None
    return state if state and state.speculates else None


def _live_chunks(sequence: Sequence) -> int:
    """Counts its chunks in flight that are not rejected. The first may hold only known tokens."""
    starts = [draft_chunk.start for draft_chunk in sequence.draft_chunks if not draft_chunk.rejected]
    return len(starts) + (sequence.done < (starts[0] if starts else sequence.fed))
