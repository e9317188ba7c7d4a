"""The dispatcher turns requests into headers, and results into tokens. It knows no link and no thread."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Reversible
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

from pipe.engine.masks import Masks
from pipe.engine.request_state import RequestState
from pipe.engine.speculation.draft_model import Drafter
from pipe.engine.speculation.speculator import Speculator
from pipe.errors import PipelineError
from pipe.planning.plan import Plan
from pipe.program.batch import FULL
from pipe.protocol.messages import (
    NO_TOKEN,
    BatchFailed,
    BatchOutcome,
    BatchSkipped,
    BatchTiming,
    MicroBatch,
    Sample,
    SampleRequest,
    StageTimes,
)
from pipe.protocol.request import Prefill, Token
from pipe.protocol.sizes import room_for_sequences
from pipe.scheduler.draft_chunks import Drafts
from pipe.scheduler.scheduler import Limits, Scheduler
from pipe.scheduler.sequence import Batch, Sequence
from pipe.scheduler.tuner import Tuner

BREAKS_TO_ISOLATE = 2  # one more, with the request alone in the pipeline, fails it
_NOT_NUMBERS = "the model gave logits that are not numbers; --check-tensors finds damage in its file"
_NOTHING_ALLOWED = "the request's constraint, logit_bias and ignore_eos leave no token to choose"
_quick_token = partial(tuple.__new__, Token)  # a named tuple's own constructor is written in Python


@dataclass(slots=True)
class InFlightBatch:
    batch: Batch
    overlapped: bool  # another was in flight when it left
    time: float = field(default_factory=time.monotonic)
    finishing: list[Sequence] = field(default_factory=list)  # whose last row it holds, with no drafts
    scored: list[Sequence] = field(default_factory=list)
    echoed: list[Sequence] = field(default_factory=list)
    guessed: dict[Sequence, int] = field(default_factory=dict)  # so many picks each, after those of `scored`

    @property
    def is_void(self) -> bool:
        draft_chunks = self.batch.draft_chunks
        return len(draft_chunks) == len(self.batch.chunks) and all(
            draft_chunk.rejected for draft_chunk in draft_chunks.values()
        )


def make_micro_batch(
    sent: InFlightBatch, states: Mapping[Sequence, RequestState], in_flight: Reversible[InFlightBatch]
) -> MicroBatch:
    """Fills in `sent`, which is not yet `in_flight`."""
    batch = sent.batch
    scores, draft_scores, echoes, rows = [], [], [], 0
    for index, (sequence, chunk) in enumerate(zip(batch.sequences, batch.chunks, strict=True)):
        state = states[sequence]
        if index >= batch.decodes and (echo := state.echo(chunk, rows)):
            echoes.append(echo)
            sent.echoed.append(sequence)
        rows += len(chunk.tokens)
        if sequence in batch.draft_chunks:
            draft_scores += (own := _draft_scores(state, sequence, rows, len(chunk.tokens)))
            sent.guessed[sequence] = len(own)
        elif sequence.fed == len(sequence.tokens):
            sent.finishing.append(sequence)
            if state.request.max_tokens != 0:
                scores.append(state.score(rows - 1))
                sent.scored.append(sequence)
    hints = _hints(batch, in_flight) if sent.overlapped else (False, 0)
    return MicroBatch(batch.chunks, batch.copies, scores + draft_scores, echoes, *hints)


def _draft_scores(state: RequestState, sequence: Sequence, stop_row: int, rows: int) -> list[SampleRequest]:
    """For a chunk's drafts, and for its last known token if it has any."""
    drafts = sequence.drafts
    first = state.score(stop_row - 1 - len(drafts))
    return [
        state.score_after(first, drafts[:count])
        for count in range(max(len(drafts) + 1 - rows, 0), len(drafts) + 1)
    ]


def _hints(batch: Batch, in_flight: Reversible[InFlightBatch]) -> tuple[bool, int]:
    """Those that `Discards` reads."""
    voids = 0
    for earlier in reversed(in_flight):
        if earlier.is_void:
            voids += 1
        elif (
            not voids
            and batch.draft_chunks
            and len(batch.chunks) == 1
            and earlier.batch.sequences == batch.sequences
        ):
            return True, 0
        else:
            break
    return False, voids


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
        self,
        plan: Plan,
        constrain: Callable[[RequestState, Token | None], None],
        drafter: Drafter | None = None,
    ) -> None:
        self.outbox: deque[Callable[[], None]] = deque()  # calls of listeners, to be made in this order
        self.states: dict[RequestState, None] = {}  # oldest first
        self.busy_seconds: list[float] = []
        self._constrain, self._drafter = constrain, drafter
        self._pool_busy_seconds = 0.0
        self._counts: Counter[str] = Counter()
        self._suspects: list[RequestState] = []  # while there are any, only the first of them runs
        self._fixed_micro_batches: int | None = None
        self._reset(plan)

    def add(self, state: RequestState) -> None:
        self.states[state] = None
        if constraint := state.request.constraint:
            state.masks = Masks(constraint, self.plan.vocab_size)
            self._constrain(state, None)
        self._offer(state)

    def end(self, state: RequestState, cause: str | None = None) -> None:
        """With a cause, its listener gets that as an error."""
        if state in self.states:
            del self.states[state]
            self._withdraw(state)
            self._acquit(state)
            if cause:
                self.outbox.append(partial(state.listener, PipelineError(cause)))

    def end_all(self, cause: str) -> None:
        self.outbox.extend(partial(state.listener, PipelineError(cause)) for state in self.states)
        self.states, self._suspects = {}, []
        self.replay(self.plan)

    def micro_batches(self) -> Iterator[MicroBatch]:
        """Of all the micro-batches that can be sent now."""
        self._scheduler.pace = self._tuner.pace
        if self._speculator:
            self._speculator.attend(self._scheduled)
        while batch := self._scheduler.next_batch(self._drafts()):
            yield self._header(batch)

    def absorb(self, result: BatchOutcome, watchers: Iterable[Callable[[BatchTiming], None]]) -> None:
        """Takes the result of the oldest micro-batch in flight."""
        sent = self._in_flight.popleft()
        batch, overlapped = sent.batch, sent.overlapped or bool(self._in_flight)
        self._counts["micro_batches"] += 1
        if isinstance(result, BatchFailed):
            self._retire(batch, batch.sequences, result.cause)
            return
        trip = self._time(sent, list(result.times))
        self.outbox.extend(partial(watcher, trip) for watcher in watchers)
        if isinstance(result, BatchSkipped):
            self._scheduler.retire(batch)
            return
        all_picks = iter(result.samples)
        picks = {sequence: next(all_picks) for sequence in sent.scored}
        echoes = dict(zip(sent.echoed, result.prompt_logprobs, strict=True))
        unsound = [batch.sequences[index] for index in result.non_finite_chunks]
        following = self._verify(sent, all_picks, unsound)
        broken = [sequence for sequence in unsound if sequence not in batch.draft_chunks]
        broken += [sequence for sequence, picked in picks.items() if picked is None]
        broken += [sequence for sequence, rated in echoes.items() if None in rated]
        self._retire(batch, broken, _NOT_NUMBERS)
        for sequence, rated in echoes.items():
            if state := self._scheduled.get(sequence):
                state.add_prompt_logprobs([each for each in rated if each])
        picks |= following
        for sequence in (*sent.finishing, *following):
            if state := self._scheduled.get(sequence):
                self._answer(state, picks.get(sequence), verifies=sequence in following)
        if self._speculator:
            self._speculator.observe(trip, overlapped, self._scheduled)
        self._tuner.observe(trip, self._scheduler.decoding)

    def resume(self, state: RequestState, token: Token | None, mask: bytes | None) -> None:
        """The constraint has taken the token, if any. Without a mask, it is finished."""
        if state not in self.states:
            return
        state.mask, state.awaits_mask = mask, False
        if token:
            self._extend(state, token if mask is not None else token._replace(finish="complete"))
        else:
            self._offer(state)

    def refuse(self, state: RequestState, error: BaseException) -> None:
        self.end(state, f"the request's constraint failed: {error}")

    def lose_state(self, cause: str) -> None:
        """The pipeline broke. Finds out, break by break, whether a request is to blame."""
        sequences = {sequence: None for sent in self._in_flight for sequence in sent.batch.sequences}
        blamed = [self._scheduled[sequence] for sequence in sequences if sequence in self._scheduled]
        for state in blamed:
            state.count_break()
            if state.breaks > BREAKS_TO_ISOLATE and len(sequences) == 1:
                self.end(state, f"this request broke the pipeline {state.breaks} times in a row: {cause}")
            elif state.breaks >= BREAKS_TO_ISOLATE and state not in self._suspects:
                self._suspects.append(state)
        self._counts["breaks"] += 1
        self.replay(self.plan)

    def replay(self, plan: Plan) -> None:
        """Starts every request again from its tokens, on stages that hold no state."""
        self._counts["preemptions"] += self._scheduler.preemptions
        for state in self.states:
            state.sequence = None
        self._reset(plan)
        suspects, self._suspects = self._suspects, []  # or ending one would let in others that do not fit
        for state in [state for state in self.states if len(state.tokens) >= plan.context]:
            self.end(
                state,
                f"the pipeline was rebuilt with a context of {plan.context}, too small for this request",
            )
        self._suspects = [state for state in suspects if state in self.states]
        self._offer_all()

    def fix_micro_batches(self, count: int | None) -> None:
        self._tuner.fix_micro_batches(count)
        self._fixed_micro_batches = count

    def stats(self) -> Stats:
        scheduler, counts = self._scheduler, self._counts
        pools = scheduler.tables.pools
        return Stats(
            running=scheduler.running,
            waiting=len(self.states) - scheduler.running,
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
        self._scheduled: dict[Sequence, RequestState] = {}
        self._in_flight: deque[InFlightBatch] = deque()
        self.fix_micro_batches(self._fixed_micro_batches)
        if len(self.busy_seconds) != len(plan.stages):
            self.busy_seconds = [0.0] * len(plan.stages)

    def _offer(self, state: RequestState) -> None:
        """Hands it to the scheduler, unless it must wait for something else."""
        if state.sequence or state.awaits_mask or (self._suspects and state is not self._suspects[0]):
            return
        sequence = state.new_sequence(self.plan)
        self._scheduled[sequence] = state
        self._scheduler.add(sequence)

    def _offer_all(self) -> None:
        for state in self.states:
            self._offer(state)

    def _withdraw(self, state: RequestState) -> None:
        if state.sequence:
            del self._scheduled[state.sequence]
            self._scheduler.remove(state.sequence)
            state.sequence = None

    def _acquit(self, state: RequestState) -> None:
        if state in self._suspects:
            self._suspects.remove(state)
            if self._suspects:
                self._withdraw(state)
            self._offer_all()

    def _drafts(self) -> Drafts | None:
        scheduler = self._scheduler
        if not self._speculator or self._suspects or not scheduler.takes_drafts:
            return None
        return self._speculator.offer(self._scheduled, scheduler.decoding, scheduler.pace.micro_batches)

    def _header(self, batch: Batch) -> MicroBatch:
        for sequence, chunk in zip(
            batch.sequences[batch.decodes :], batch.chunks[batch.decodes :], strict=True
        ):
            if (state := self._scheduled[sequence]).began is None:
                state.began, state.cached_tokens = time.perf_counter(), chunk.start
                self._counts["cached_tokens"] += chunk.start
        for sequence, draft_chunk in batch.draft_chunks.items():
            drafted = sequence.fed - max(draft_chunk.start, len(sequence.tokens))
            self._scheduled[sequence].drafted += drafted
            self._counts["drafted_tokens"] += drafted
        sent = InFlightBatch(batch, overlapped=bool(self._in_flight))
        header = make_micro_batch(sent, self._scheduled, self._in_flight)
        self._in_flight.append(sent)
        return header

    def _verify(
        self, sent: InFlightBatch, picks: Iterator[Sample | None], unsound: list[Sequence]
    ) -> dict[Sequence, Sample | None]:
        """Hands out the right drafts within each guess, and returns the pick that follows them."""
        following: dict[Sequence, Sample | None] = {}
        for sequence, count in sent.guessed.items():
            own = [sample for sample in islice(picks, count) if sample]
            if sent.batch.draft_chunks[sequence].rejected:
                continue
            state = self._scheduled[sequence]
            if sequence in unsound or len(own) < count:  # perhaps only a wrong draft is to blame
                state.speculates = False
                self._scheduler.retract(sequence)
                continue
            while len(own) > 1 and [own[0].token] == sequence.drafts[:1]:
                self._answer(state, own.pop(0), verifies=True)
            following[sequence] = own[0]
        return following

    def _retire(self, batch: Batch, broken: list[Sequence], cause: str) -> None:
        self._scheduler.retire(batch, broken)
        for sequence in broken:
            if state := self._scheduled.get(sequence):
                self.end(state, cause)

    def _answer(self, state: RequestState, picked: Sample | None, *, verifies: bool) -> None:
        """Its last row is back, with a `Sample` unless it asked for no token."""
        now = time.perf_counter()
        if not state.prefilled and state.on_prefill:
            prefill = Prefill(state.cached_tokens, state.began or now, now, state.prompt_logprobs)
            self.outbox.append(partial(state.on_prefill, prefill))
        state.prefilled = True
        if not picked or picked.token == NO_TOKEN:
            self.end(state, _NOTHING_ALLOWED if picked else None)
            return
        if self._suspects and len(state.tokens) > state.admitted_tokens:  # a decode has come through
            self._acquit(state)
        chosen, logprob, top = picked
        if state.sequence and state.sequence.drafts and state.sequence.drafts[0] == chosen:
            state.accepted += 1
            self._counts["accepted_tokens"] += 1
        stops = chosen in state.request.stop_tokens
        token = _quick_token(
            (chosen, logprob, top, "stop" if stops else None, now, state.drafted, state.accepted)
        )
        if not state.masks or stops:
            self._extend(state, token)
        elif verifies or (
            state.sequence and state.sequence.draft_chunks
        ):  # the scheduler must hear of it at once
            try:
                mask = state.masks.advance(chosen)
            except BaseException as error:  # a panic in native code is not an Exception
                self.refuse(state, error)
            else:
                self.resume(state, token, mask)
        else:
            state.awaits_mask = True
            self._constrain(state, token)

    def _extend(self, state: RequestState, token: Token) -> None:
        state.tokens.append(token.id)
        self._counts["generated_tokens"] += 1
        if not token.finish and len(state.tokens) >= state.longest(self.plan.context):
            token = token._replace(finish="length")
        self.outbox.append(partial(state.listener, token))
        if token.finish:
            self.end(state)
        elif state.sequence:
            self._scheduler.extend(state.sequence, token.id)
        else:
            self._offer(state)

    def _time(self, sent: InFlightBatch, times: list[StageTimes]) -> BatchTiming:
        trip = BatchTiming(
            sent.time, time.monotonic(), sent.batch.prompt_tokens, sent.batch.decode_rows, times
        )
        self._counts["prompt_tokens"] += trip.prompt_tokens
        self.busy_seconds = [busy + own.busy for busy, own in zip(self.busy_seconds, times, strict=True)]
        self._pool_busy_seconds += sum(own.pool_busy for own in times)
        return trip
