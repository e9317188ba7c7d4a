"""The dispatcher turns requests into headers, and results into tokens. It knows no link and no thread."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Reversible
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from pipe.engine.masks import Masks
from pipe.engine.request_state import Job
from pipe.engine.speculation.draft_model import Drafter
from pipe.engine.speculation.speculator import Speculator
from pipe.errors import PipelineError
from pipe.planning.plan import Plan
from pipe.program.batch import FULL
from pipe.protocol.messages import Score, StageTimes, Trip
from pipe.protocol.request import Prefill, PromptToken, Token
from pipe.protocol.sizes import room_for_sequences
from pipe.scheduler.draft_chunks import Drafts
from pipe.scheduler.scheduler import Limits, Scheduler
from pipe.scheduler.sequence import Batch, Sequence
from pipe.scheduler.tuner import Tuner
from pipe.transport.link import Header
from pipe.worker.sampler import NO_TOKEN

BREAKS_TO_ISOLATE = 2  # one more, with the request alone in the pipeline, fails it
_NOT_NUMBERS = "the model gave logits that are not numbers; --check-tensors finds damage in its file"
_NOTHING_ALLOWED = "the request's constraint, logit_bias and ignore_eos leave no token to choose"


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


class Stats(NamedTuple):
    running: int  # requests that hold state
    waiting: int
    outstanding: int  # micro-batches that were sent and have not returned
    kv_blocks: int
    free_blocks: int
    cached_blocks: int  # kept for reuse, and given up on demand
    held_blocks: int  # by requests, in all state groups; 0 when idle
    # The rest only grow, across recoveries too.
    prompt_tokens: int  # computed, replays included
    cached_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int  # of those
    micro_batches: int
    preemptions: int
    breaks: int
    busy_seconds: list[float]  # per stage; starts anew if a recovery changes their number
    pool_busy_seconds: float


def plan_limits(plan: Plan) -> Limits:
    capacity, link = plan.capacity, plan.links[0]
    blocks = {group: capacity.blocks(group) for group in (FULL, *plan.state_groups)}
    room = room_for_sequences(link, capacity)
    drafts = (plan.speculation.rows, plan.speculation.spare_states) if plan.speculation else (0, 0)
    return Limits(
        plan.workers, link.slots, plan.parallel, capacity.tokens, blocks, plan.window, room, *drafts
    )


class Dispatcher:
    """`constrain` is told when a job's constraint must advance. Someone then calls `resume` or `end`."""

    def __init__(
        self, plan: Plan, constrain: Callable[[Job, Token | None], None], drafter: Drafter | None = None
    ) -> None:
        self.outbox: deque[Callable[[], None]] = deque()  # calls of listeners, to be made in this order
        self.jobs: dict[Job, None] = {}  # oldest first
        self.busy_seconds: list[float] = []
        self._constrain, self._drafter = constrain, drafter
        self._pool_busy_seconds = 0.0
        self._counts: Counter[str] = Counter()
        self._suspects: list[Job] = []  # while there are any, only the first of them runs
        self._fixed_micro_batches: int | None = None
        self._reset(plan)

    def add(self, job: Job) -> None:
        self.jobs[job] = None
        if constraint := job.request.constraint:
            job.masks = Masks(constraint, self.plan.vocab_size)
            self._constrain(job, None)
        self._offer(job)

    def end(self, job: Job, cause: str | None = None) -> None:
        """With a cause, its listener gets that as an error."""
        if job in self.jobs:
            del self.jobs[job]
            self._withdraw(job)
            self._acquit(job)
            if cause:
                self.outbox.append(partial(job.listener, PipelineError(cause)))

    def end_all(self, cause: str) -> None:
        self.outbox.extend(partial(job.listener, PipelineError(cause)) for job in self.jobs)
        self.jobs, self._suspects = {}, []
        self.replay(self.plan)

    def headers(self) -> Iterator[Header]:
        """Of all the micro-batches that can be sent now."""
        self._scheduler.pace = self._tuner.pace
        if self._speculator:
            self._speculator.attend(self._scheduled)
        while batch := self._scheduler.next_batch(self._drafts()):
            yield self._header(batch)

    def absorb(self, result: Header, watchers: Iterable[Callable[[Trip], None]]) -> None:
        """Takes the result of the oldest micro-batch in flight."""
        sent = self._in_flight.popleft()
        batch, overlapped = sent.batch, sent.overlapped or bool(self._in_flight)
        self._counts["micro_batches"] += 1
        if "spoiled" in result:
            self._retire(batch, batch.sequences, result["spoiled"])
            return
        trip = self._time(sent, [StageTimes(*own) for own in result["times"]])
        self.outbox.extend(partial(watcher, trip) for watcher in watchers)
        if "skipped" in result:
            self._scheduler.retire(batch)
            return
        all_picks = iter(result["picks"])
        picks = {sequence: next(all_picks) for sequence in sent.scored}
        echoes = dict(zip(sent.echoed, result["echoes"], strict=True))
        unsound = [batch.sequences[index] for index in result["not_finite"]]
        following = self._verify(sent, all_picks, unsound)
        broken = [sequence for sequence in unsound if sequence not in batch.guesses]
        broken += [sequence for sequence, picked in picks.items() if picked is None]
        broken += [sequence for sequence, rated in echoes.items() if None in rated]
        self._retire(batch, broken, _NOT_NUMBERS)
        for sequence, rated in echoes.items():
            if job := self._scheduled.get(sequence):
                job.add_prompt_logprobs([PromptToken(logprob, _pairs(top)) for logprob, top in rated])
        picks |= following
        for sequence in (*sent.finishing, *following):
            if job := self._scheduled.get(sequence):
                self._answer(job, picks.get(sequence), verifies=sequence in following)
        if self._speculator:
            self._speculator.observe(trip, overlapped, self._scheduled)
        self._tuner.observe(trip, self._scheduler.decoding)

    def resume(self, job: Job, token: Token | None, mask: bytes | None) -> None:
        """The constraint has taken the token, if any. Without a mask, it is finished."""
        if job not in self.jobs:
            return
        job.mask, job.awaits_mask = mask, False
        if token:
            self._extend(job, token if mask is not None else token._replace(finish="complete"))
        else:
            self._offer(job)

    def refuse(self, job: Job, error: BaseException) -> None:
        self.end(job, f"the request's constraint failed: {error}")

    def lose_state(self, cause: str) -> None:
        """The pipeline broke. Finds out, break by break, whether a request is to blame."""
        sequences = {sequence: None for sent in self._in_flight for sequence in sent.batch.sequences}
        blamed = [self._scheduled[sequence] for sequence in sequences if sequence in self._scheduled]
        for job in blamed:
            job.count_break()
            if job.breaks > BREAKS_TO_ISOLATE and len(sequences) == 1:
                self.end(job, f"this request broke the pipeline {job.breaks} times in a row: {cause}")
            elif job.breaks >= BREAKS_TO_ISOLATE and job not in self._suspects:
                self._suspects.append(job)
        self._counts["breaks"] += 1
        self.replay(self.plan)

    def replay(self, plan: Plan) -> None:
        """Starts every request again from its tokens, on stages that hold no state."""
        self._counts["preemptions"] += self._scheduler.preemptions
        for job in self.jobs:
            job.sequence = None
        self._reset(plan)
        suspects, self._suspects = self._suspects, []  # or ending one would let in others that do not fit
        for job in [job for job in self.jobs if len(job.tokens) >= plan.context]:
            self.end(
                job,
                f"the pipeline was rebuilt with a context of {plan.context}, too small for this request",
            )
        self._suspects = [job for job in suspects if job in self.jobs]
        self._offer_all()

    def fix_micro_batches(self, count: int | None) -> None:
        self._tuner.fix_micro_batches(count)
        self._fixed_micro_batches = count

    def stats(self) -> Stats:
        scheduler, counts = self._scheduler, self._counts
        pools = scheduler.tables.pools
        return Stats(
            running=scheduler.running,
            waiting=len(self.jobs) - scheduler.running,
            outstanding=len(self._in_flight),
            kv_blocks=pools[FULL].count,
            free_blocks=len(pools[FULL].free),
            cached_blocks=len(pools[FULL].idle),
            held_blocks=sum(pool.count - pool.available for pool in pools.values()),
            prompt_tokens=counts["prompt_tokens"],
            cached_tokens=counts["cached_tokens"],
            generated_tokens=counts["generated_tokens"],
            drafted_tokens=counts["drafted_tokens"],
            accepted_tokens=counts["accepted_tokens"],
            micro_batches=counts["micro_batches"],
            preemptions=counts["preemptions"] + scheduler.preemptions,
            breaks=counts["breaks"],
            busy_seconds=self.busy_seconds,
            pool_busy_seconds=self._pool_busy_seconds,
        )

    def _reset(self, plan: Plan) -> None:
        self.plan, limits = plan, plan_limits(plan)
        self._scheduler = Scheduler(limits)
        self._tuner = Tuner(limits, plan.stages_by_pool)
        self._speculator = Speculator(plan, self._drafter) if plan.speculation else None
        self._scheduled: dict[Sequence, Job] = {}
        self._in_flight: deque[Sent] = deque()
        self.fix_micro_batches(self._fixed_micro_batches)
        if len(self.busy_seconds) != len(plan.stages):
            self.busy_seconds = [0.0] * len(plan.stages)

    def _offer(self, job: Job) -> None:
        """Hands it to the scheduler, unless it must wait for something else."""
        if job.sequence or job.awaits_mask or (self._suspects and job is not self._suspects[0]):
            return
        sequence = job.new_sequence(self.plan)
        self._scheduled[sequence] = job
        self._scheduler.add(sequence)

    def _offer_all(self) -> None:
        for job in self.jobs:
            self._offer(job)

    def _withdraw(self, job: Job) -> None:
        if job.sequence:
            del self._scheduled[job.sequence]
            self._scheduler.remove(job.sequence)
            job.sequence = None

    def _acquit(self, job: Job) -> None:
        if job in self._suspects:
            self._suspects.remove(job)
            if self._suspects:
                self._withdraw(job)
            self._offer_all()

    def _drafts(self) -> Drafts | None:
        scheduler = self._scheduler
        if not self._speculator or self._suspects or not scheduler.takes_drafts:
            return None
        return self._speculator.offer(self._scheduled, scheduler.decoding, scheduler.pace.micro_batches)

    def _header(self, batch: Batch) -> Header:
        for sequence, chunk in zip(
            batch.sequences[batch.decodes :], batch.chunks[batch.decodes :], strict=True
        ):
            if (job := self._scheduled[sequence]).began is None:
                job.began, job.cached_tokens = time.perf_counter(), chunk.start
                self._counts["cached_tokens"] += chunk.start
        for sequence, guess in batch.guesses.items():
            drafted = sequence.fed - max(guess.start, len(sequence.tokens))
            self._scheduled[sequence].drafted += drafted
            self._counts["drafted_tokens"] += drafted
        sent = Sent(batch, overlapped=bool(self._in_flight))
        header = make_header(sent, self._scheduled, self._in_flight)
        self._in_flight.append(sent)
        return header

    def _verify(self, sent: Sent, picks: Iterator[Any], unsound: list[Sequence]) -> dict[Sequence, Any]:
        """Hands out the right drafts within each guess, and returns the pick that follows them."""
        following = {}
        for sequence, count in sent.guessed.items():
            own = list(islice(picks, count))
            if sent.batch.guesses[sequence].void:
                continue
            job = self._scheduled[sequence]
            if sequence in unsound or None in own:  # perhaps only a wrong draft is to blame
                job.speculates = False
                self._scheduler.retract(sequence)
                continue
            while len(own) > 1 and [own[0][0]] == sequence.drafts[:1]:
                self._answer(job, own.pop(0), verifies=True)
            following[sequence] = own[0]
        return following

    def _retire(self, batch: Batch, broken: list[Sequence], cause: str) -> None:
        self._scheduler.retire(batch, broken)
        for sequence in broken:
            if job := self._scheduled.get(sequence):
                self.end(job, cause)

    def _answer(
        self, job: Job, picked: tuple[int, float | None, list[Any]] | None, *, verifies: bool
    ) -> None:
        """Its last row is back, with a `Pick` unless it asked for no token."""
        now = time.perf_counter()
        if not job.prefilled and job.on_prefill:
            prefill = Prefill(job.cached_tokens, job.began or now, now, job.prompt_logprobs)
            self.outbox.append(partial(job.on_prefill, prefill))
        job.prefilled = True
        if not picked or picked[0] == NO_TOKEN:
            self.end(job, _NOTHING_ALLOWED if picked else None)
            return
        if self._suspects and len(job.tokens) > job.admitted_tokens:  # a decode has come through
            self._acquit(job)
        chosen, logprob, top = picked
        if job.sequence and job.sequence.drafts and job.sequence.drafts[0] == chosen:
            job.accepted += 1
            self._counts["accepted_tokens"] += 1
        stops = chosen in job.request.stop_tokens
        token = Token(
            chosen, logprob, top and _pairs(top), "stop" if stops else None, now, job.drafted, job.accepted
        )
        if not job.masks or stops:
            self._extend(job, token)
        elif verifies or (job.sequence and job.sequence.guesses):  # the scheduler must hear of it at once
            try:
                mask = job.masks.advance(chosen)
            except BaseException as error:  # a panic in native code is not an Exception
                self.refuse(job, error)
            else:
                self.resume(job, token, mask)
        else:
            job.awaits_mask = True
            self._constrain(job, token)

    def _extend(self, job: Job, token: Token) -> None:
        job.tokens.append(token.id)
        self._counts["generated_tokens"] += 1
        if not token.finish and len(job.tokens) >= job.longest(self.plan.context):
            token = token._replace(finish="length")
        self.outbox.append(partial(job.listener, token))
        if token.finish:
            self.end(job)
        elif job.sequence:
            self._scheduler.extend(job.sequence, token.id)
        else:
            self._offer(job)

    def _time(self, sent: Sent, times: list[StageTimes]) -> Trip:
        trip = Trip(sent.time, time.monotonic(), sent.batch.prompt_tokens, sent.batch.decode_rows, times)
        self._counts["prompt_tokens"] += trip.prompt_tokens
        self.busy_seconds = [busy + own.busy for busy, own in zip(self.busy_seconds, times, strict=True)]
        self._pool_busy_seconds += sum(own.pool_busy for own in times)
        return trip


def _pairs(top: list[Any]) -> list[tuple[int, float]]:
    """A link turns tuples into lists."""
    return [(token, logprob) for token, logprob in top]
