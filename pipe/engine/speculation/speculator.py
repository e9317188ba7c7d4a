"""Chooses the drafts that the scheduler is offered for its next micro-batch."""

from collections.abc import Mapping
from functools import partial

from pipe.engine.request_state import RequestState
from pipe.engine.speculation.draft_model import Drafter, DraftModelTrial
from pipe.engine.speculation.policy import PLAIN, Room, RowCosts, best_stride, planned_factor, row_counts
from pipe.planning.plan import Plan
from pipe.program.batch import RECURRENT
from pipe.protocol.messages import BatchTiming
from pipe.scheduler.draft_chunks import Drafts
from pipe.scheduler.sequence import Sequence
from pipe.units import ceil_div


class Speculator:
    def __init__(self, plan: Plan, drafter: Drafter | None) -> None:
        assert plan.speculation
        self._plan, self._rows, self._least = plan, plan.speculation.rows, plan.speculation.least_drafts
        self._costs = RowCosts(partial(planned_factor, plan), len(plan.stages), plan.stages_by_pool)
        self._drafter, self._duty = drafter, DraftModelTrial()
        self._lone: tuple[RequestState, int, float] | None = (
            None  # the one stream, with its length at the last trip
        )

    def attend(self, scheduled: Mapping[Sequence, RequestState]) -> None:
        """The draft model serves a request that runs alone, and reads its prompt while the stages do."""
        if not self._drafter:
            return
        if self._duty.on and (state := _lone_job(scheduled)):
            # One row more, for the token that the last chunk gives by itself, and one for the next chunk.
            ahead = (self._plan.workers + 1) * self._rows
            self._drafter.follow(state, min(len(state.tokens) + ahead, self._last_row(state)))
        else:
            self._drafter.rest()

    def offer(self, scheduled: Mapping[Sequence, RequestState], streams: int, micro_batches: int) -> Drafts:
        """`streams` sequences decode, and no prompt is being read."""
        if not streams:
            return {}
        used = min(streams, micro_batches)
        sharing = ceil_div(streams, used)
        rows, chunks = self._rows // sharing, max(min(micro_batches, self._plan.workers) // streams, 1)
        # Only a chunk behind another can be all drafts.
        if rows < (least := self._least + (self._least > 1 or chunks == 1)):
            return {}
        room = Room(row_counts(least, rows), chunks, sharing, used, RECURRENT in self._plan.state_groups)
        running = (
            (sequence, state)
            for sequence, state in scheduled.items()
            if sequence.running and state.speculates
        )
        return {
            sequence: drafts for sequence, state in running if (drafts := self._drafts(sequence, state, room))
        }

    def observe(
        self, trip: BatchTiming, overlapped: bool, scheduled: Mapping[Sequence, RequestState]
    ) -> None:
        """After the trip's tokens have been handed out."""
        if not trip.prompt_tokens and trip.decode_tokens <= self._rows:
            self._costs.observe(trip, overlapped)
        if self._drafter:
            state, before = _lone_job(scheduled), self._lone
            self._lone = (state, len(state.tokens), trip.returned) if state else None
            if state and before and before[0] is state and not trip.prompt_tokens:
                self._duty.observe(len(state.tokens) - before[1], trip.returned - before[2])

    def _drafts(self, sequence: Sequence, state: RequestState, room: Room) -> list[int]:
        tokens, sent = state.tokens, sequence.drafts
        if state.awaits_mask or (in_flight := _live_chunks(sequence)) >= room.chunks:
            return []
        state.ngram.follow(tokens)
        most = len(sent) + room.rows[-1]
        sources = [(state.ngram.chance, state.ngram.drafts(tokens, most))]
        if self._drafter:
            sources.append((self._drafter.chance, self._drafter.drafts(most)))
        usable = [each for each in sources if len(each[1]) > len(sent) and each[1][: len(sent)] == sent]
        if not usable:
            return []
        chance, expected = max(usable)
        stride = best_stride(chance, self._costs, room)
        if stride == PLAIN or in_flight >= stride.chunks:
            return []
        count = min(
            stride.rows - max(len(tokens) - sequence.fed, 0), self._last_row(state) - len(tokens) - len(sent)
        )
        drafts = expected[len(sent) : len(sent) + max(count, 0)]
        # No draft may end the answer, so that only the last token of a chunk can.
        del drafts[
            next((n for n, token in enumerate(drafts) if token in state.request.stop_tokens), len(drafts)) :
        ]
        if state.masks and drafts:
            drafts = state.masks.foresee(sent, drafts)
        return drafts if len(drafts) >= self._least else []

    def _last_row(self, state: RequestState) -> int:
        """One past it: an answer's last token is never fed."""
        return state.longest(self._plan.context) - 1


def _lone_job(scheduled: Mapping[Sequence, RequestState]) -> RequestState | None:
    state = next(iter(scheduled.values())) if len(scheduled) == 1 else None
    return state if state and state.speculates else None


def _live_chunks(sequence: Sequence) -> int:
    """A chunk of known tokens alone may be in flight ahead of the guesses."""
    starts = [draft_chunk.start for draft_chunk in sequence.draft_chunks if not draft_chunk.rejected]
    return len(starts) + (sequence.done < (starts[0] if starts else sequence.fed))
