"""Chooses the drafts that the scheduler is offered for its next micro-batch."""

from collections.abc import Mapping
from functools import partial

from pipe.engine.request_state import Job
from pipe.engine.speculation.draft_model import Drafter, Duty
from pipe.engine.speculation.policy import PLAIN, Room, RowCosts, best_stride, planned_factor, row_counts
from pipe.planning.plan import Plan
from pipe.program.batch import RECURRENT
from pipe.protocol.messages import Trip
from pipe.scheduler.draft_chunks import Drafts
from pipe.scheduler.sequence import Sequence


class Speculator:
    def __init__(self, plan: Plan, drafter: Drafter | None) -> None:
        assert plan.speculation
        self._plan, self._rows, self._least = plan, plan.speculation.rows, plan.speculation.least_drafts
        self._costs = RowCosts(partial(planned_factor, plan), len(plan.stages), plan.stages_by_pool)
        self._drafter, self._duty = drafter, Duty()
        self._lone: tuple[Job, int, float] | None = None  # the one stream, with its length at the last trip

    def attend(self, scheduled: Mapping[Sequence, Job]) -> None:
        """The draft model serves a request that runs alone, and reads its prompt while the stages do."""
        if not self._drafter:
            return
        if self._duty.on and (job := _lone_job(scheduled)):
            # One row more, for the token that the last chunk gives by itself, and one for the next chunk.
            ahead = (self._plan.workers + 1) * self._rows
            self._drafter.follow(job, min(len(job.tokens) + ahead, self._last_row(job)))
        else:
            self._drafter.rest()

    def offer(self, scheduled: Mapping[Sequence, Job], streams: int, micro_batches: int) -> Drafts:
        """`streams` sequences decode, and no prompt is being read."""
        if not streams:
            return {}
        used = min(streams, micro_batches)
        sharing = -(-streams // used)
        rows, chunks = self._rows // sharing, max(min(micro_batches, self._plan.workers) // streams, 1)
        # Only a chunk behind another can be all drafts.
        if rows < (least := self._least + (self._least > 1 or chunks == 1)):
            return {}
        room = Room(row_counts(least, rows), chunks, sharing, used, RECURRENT in self._plan.state_groups)
        running = (
            (sequence, job) for sequence, job in scheduled.items() if sequence.running and job.speculates
        )
        return {
            sequence: drafts for sequence, job in running if (drafts := self._drafts(sequence, job, room))
        }

    def observe(self, trip: Trip, overlapped: bool, scheduled: Mapping[Sequence, Job]) -> None:
        """After the trip's tokens have been handed out."""
        if not trip.prompt_tokens and trip.decode_tokens <= self._rows:
            self._costs.observe(trip, overlapped)
        if self._drafter:
            job, before = _lone_job(scheduled), self._lone
            self._lone = (job, len(job.tokens), trip.returned) if job else None
            if job and before and before[0] is job and not trip.prompt_tokens:
                self._duty.observe(len(job.tokens) - before[1], trip.returned - before[2])

    def _drafts(self, sequence: Sequence, job: Job, room: Room) -> list[int]:
        tokens, sent = job.tokens, sequence.drafts
        if job.awaits_mask or (in_flight := _live_chunks(sequence)) >= room.chunks:
            return []
        job.lookup.follow(tokens)
        most = len(sent) + room.rows[-1]
        sources = [(job.lookup.chance, job.lookup.drafts(tokens, most))]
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
            stride.rows - max(len(tokens) - sequence.fed, 0), self._last_row(job) - len(tokens) - len(sent)
        )
        drafts = expected[len(sent) : len(sent) + max(count, 0)]
        # No draft may end the answer, so that only the last token of a chunk can.
        del drafts[
            next((n for n, token in enumerate(drafts) if token in job.request.stop_tokens), len(drafts)) :
        ]
        if job.masks and drafts:
            drafts = job.masks.foresee(sent, drafts)
        return drafts if len(drafts) >= self._least else []

    def _last_row(self, job: Job) -> int:
        """One past it: an answer's last token is never fed."""
        return job.longest(self._plan.context) - 1


def _lone_job(scheduled: Mapping[Sequence, Job]) -> Job | None:
    job = next(iter(scheduled.values())) if len(scheduled) == 1 else None
    return job if job and job.speculates else None


def _live_chunks(sequence: Sequence) -> int:
    """A chunk of known tokens alone may be in flight ahead of the guesses."""
    starts = [guess.start for guess in sequence.guesses if not guess.void]
    return len(starts) + (sequence.done < (starts[0] if starts else sequence.fed))
