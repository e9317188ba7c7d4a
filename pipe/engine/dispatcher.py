"""The dispatcher turns requests into micro-batches, and results into tokens. It has no link or thread."""

import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

from pipe.engine.fault_isolation import FaultIsolator
from pipe.engine.in_flight import InFlightBatch, make_micro_batch
from pipe.engine.masks import Masks
from pipe.engine.request_state import RequestState
from pipe.engine.speculation.draft_model import Drafter
from pipe.engine.speculation.proposers import make_proposers
from pipe.engine.speculation.speculator import Speculator, verify
from pipe.engine.stats import Stats
from pipe.errors import PipelineError
from pipe.planning.plan import Plan
from pipe.program.batch import FULL
from pipe.protocol.messages import (
    NO_TOKEN,
    BatchFailed,
    BatchOutcome,
    BatchResult,
    BatchSkipped,
    BatchTiming,
    DraftChain,
    MicroBatch,
    Sample,
    StageTimes,
)
from pipe.protocol.parking import TransferReport
from pipe.protocol.request import Prefill, PromptProgress, Token, UnreadableWeights
from pipe.protocol.sizes import MAX_CHAIN, room_for_sequences
from pipe.scheduler.draft_chunks import Drafts
from pipe.scheduler.parking import ParkingLimits
from pipe.scheduler.scheduler import Limits, Scheduler
from pipe.scheduler.sequence import Batch, Sequence
from pipe.scheduler.tuner import Tuner

_NOT_NUMBERS = "the model gave logits that are not numbers; --check-tensors finds damage in its file"
_NOTHING_ALLOWED = "the request's constraint, logit_bias and ignore_eos leave no token to choose"
_quick_token = partial(tuple.__new__, Token)  # a named tuple's own constructor is written in Python


def plan_limits(plan: Plan) -> Limits:
    """Returns what the scheduler needs to know of a plan."""
    capacity, link = plan.capacity, plan.links[0]
    blocks = {group: capacity.blocks(group) for group in (FULL, *plan.state_groups)}
    room = room_for_sequences(link, capacity)
    on_cpus, parking = all(stage.backend == "cpu" for stage in plan.stages), plan.parking
    return Limits(
        plan.workers,
        link.slots,
        plan.parallel,
        capacity.micro_batch_tokens,
        blocks,
        plan.window,
        room,
        plan.speculation.rows if plan.speculation else 0,
        plan.most_tentative,
        lookahead=MAX_CHAIN if plan.mtp else 0,
        rounds_alike=on_cpus,
        # A lone CPU's chunks take so long that a queued one would only keep a short request waiting.
        queues_prefill=plan.workers > 1 or not on_cpus,
        parking=ParkingLimits(parking.block_bytes, parking.keys, parking.saved_blocks) if parking else None,
    )


class Dispatcher:
    """This joins the requests to the scheduler and the speculator.

    It calls nobody back: after each call, its owner empties `outbox` and `masks_due`.
    """

    def __init__(self, plan: Plan, drafter: Drafter | None = None) -> None:
        self.outbox: deque[Callable[[], None]] = deque()  # calls of listeners, to be made in this order
        # Requests whose constraint must take that token, if any. Each waits for `resume` or `refuse`.
        self.masks_due: deque[tuple[RequestState, Token | None]] = deque()
        self.states: dict[RequestState, None] = {}  # oldest first
        self.busy_seconds: list[float] = []
        self._drafter = drafter
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._last_return = 0.0
        self._counts: Counter[str] = Counter()
        self._isolator = FaultIsolator()
        self._fixed_micro_batches: int | None = None
        self._reset(plan)

    @property
    def is_saving(self) -> bool:
        """Says whether some state has yet to reach the disk."""
        return bool((parking := self._scheduler.parking) and parking.is_saving)

    def add(self, state: RequestState) -> None:
        self.states[state] = None
        if constraint := state.request.constraint:
            state.masks = Masks(constraint, self.plan.vocab_size)
            self.masks_due.append((state, None))
        self._offer(state)

    def end(self, state: RequestState, cause: str | None = None, kind: type = PipelineError) -> None:
        """Ends a request. With a cause, its listener gets that as an error of this kind."""
        if state in self.states:
            del self.states[state]
            self._withdraw(state)
            if self._isolator.forget(state):
                self._offer_all()
            if cause:
                self.outbox.append(partial(state.listener, kind(cause)))

    def end_all(self, cause: str) -> None:
        self.outbox.extend(partial(state.listener, PipelineError(cause)) for state in self.states)
        self.states, self._isolator = {}, FaultIsolator()
        self.masks_due.clear()
        self.replay(self.plan)

    def micro_batches(self) -> Iterator[MicroBatch]:
        """Yields all the micro-batches that can be sent now."""
        self._scheduler.pace = self._tuner.pace
        if self._speculator:
            self._speculator.prepare(self._scheduled)
        while batch := self._scheduler.next_batch(self._drafts()):
            yield self._dispatch(batch)

    def absorb(self, result: BatchOutcome, watchers: Iterable[Callable[[BatchTiming], None]]) -> None:
        """Takes the result of the oldest micro-batch in flight."""
        sent = self._in_flight.popleft()
        batch, overlapped = sent.batch, sent.overlapped or bool(self._in_flight)
        self._counts["micro_batches"] += bool(batch.chunks)
        if isinstance(result, BatchFailed):
            self._retire(batch, batch.sequences, result.cause, UnreadableWeights)
            return
        if result.report and result.report.warning:
            self.outbox.append(partial(logging.getLogger("pipe").warning, "%s", result.report.warning))
        if not batch.chunks:
            self._scheduler.retire(batch, report=result.report)
            return
        timing = self._time(sent, list(result.times))
        self.outbox.extend(partial(watcher, timing) for watcher in watchers)
        if isinstance(result, BatchSkipped):
            self._scheduler.retire(batch, report=result.report)
            return
        self._hand_out(sent, result)
        if self._speculator:
            self._speculator.observe(timing, result, overlapped, self._scheduled)
        self._tuner.observe(timing, self._scheduler.decoding)

    def resume(self, state: RequestState, token: Token | None, mask: bytes | None) -> None:
        """Goes on once a constraint has taken the token, if any. No mask means that it is finished."""
        if state not in self.states:
            return
        state.mask, state.awaits_mask = mask, False
        if token:
            self._extend(state, token if mask is not None else token._replace(finish="complete"))
        else:
            self._offer(state)

    def refuse(self, state: RequestState, error: BaseException) -> None:
        """Ends a request whose constraint raised."""
        self.end(state, f"the request's constraint failed: {error}")

    def lose_state(self, cause: str) -> None:
        """Counts a break against the requests in flight, and starts all requests again."""
        sequences = {sequence: None for sent in self._in_flight for sequence in sent.batch.sequences}
        sequences |= {each: None for sent in self._in_flight if (each := sent.batch.restoring)}
        blamed = [self._scheduled[sequence] for sequence in sequences if sequence in self._scheduled]
        for state in blamed:
            if error := self._isolator.blame(state, cause, alone=len(sequences) == 1):
                self.end(state, error)
        self._counts["breaks"] += 1
        self.replay(self.plan)

    def acquit(self) -> None:
        self._isolator = FaultIsolator()

    def replay(self, plan: Plan) -> None:
        """Starts every request again from its tokens, on stages that hold no state."""
        self._counts["preemptions"] += self._scheduler.preemptions
        self._counts["restored_tokens"] += self._scheduler.restored_tokens
        for state in self.states:
            state.sequence = None
        self._reset(plan)
        for state in [state for state in self.states if len(state.tokens) >= plan.context]:
            self._isolator.forget(state)  # or ending a suspect would let in others that do not fit
            self.end(
                state,
                f"the pipeline was rebuilt with a context of {plan.context}, too small for this request",
            )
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
            restored_tokens=counts["restored_tokens"] + scheduler.restored_tokens,
            generated_tokens=counts["generated_tokens"],
            drafted_tokens=counts["drafted_tokens"],
            accepted_tokens=counts["accepted_tokens"],
            micro_batches=counts["micro_batches"],
            preemptions=counts["preemptions"] + scheduler.preemptions,
            breaks=counts["breaks"],
            busy_seconds=self.busy_seconds,
            pool_busy_seconds=self._seconds["pool"],
            working_seconds=self._seconds["working"],
            prefill_seconds=self._seconds["prefill"],
            decode_seconds=self._seconds["decode"],
        )

    def _reset(self, plan: Plan) -> None:
        self.plan, limits = plan, plan_limits(plan)
        self._scheduler = Scheduler(limits)
        self._tuner = Tuner(limits, plan.stages_by_pool)
        self._speculator = Speculator(plan, make_proposers(plan, self._drafter)) if plan.speculation else None
        self._scheduled: dict[Sequence, RequestState] = {}
        self._in_flight: deque[InFlightBatch] = deque()
        self.fix_micro_batches(self._fixed_micro_batches)
        if len(self.busy_seconds) != len(plan.stages):
            self.busy_seconds = [0.0] * len(plan.stages)

    def _offer(self, state: RequestState) -> None:
        """Hands a request to the scheduler, unless it must wait for something else."""
        if state.sequence or state.awaits_mask or not self._isolator.may_run(state):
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

    def _clear_suspect(self, state: RequestState) -> None:
        """Lets the others run again, or else the next suspect."""
        if self._isolator.clear(state):
            if self._isolator.suspects:
                self._withdraw(state)
            self._offer_all()

    def _drafts(self) -> Drafts | None:
        scheduler = self._scheduler
        if not self._speculator or self._isolator.suspects or not scheduler.takes_drafts:
            return None
        return self._speculator.offer(self._scheduled, scheduler.decoding, scheduler.pace.micro_batches)

    def _dispatch(self, batch: Batch) -> MicroBatch:
        for sequence, chunk in zip(
            batch.sequences[batch.decodes :], batch.chunks[batch.decodes :], strict=True
        ):
            if (state := self._scheduled[sequence]).began is None:
                state.began, state.cached_tokens = time.perf_counter(), chunk.start
                self._counts["cached_tokens"] += chunk.start
                self._report_progress(sequence)  # the first chunk may be the whole prompt
        for sequence, draft_chunk in batch.draft_chunks.items():
            drafted = sequence.fed - max(draft_chunk.start, len(sequence.tokens))
            self._scheduled[sequence].drafted += drafted
            self._counts["drafted_tokens"] += drafted
        sent = InFlightBatch(batch, overlapped=bool(self._in_flight))
        message = make_micro_batch(sent, self._scheduled, self._in_flight)
        self._in_flight.append(sent)
        return message._replace(drafts_wanted=self._drafts_wanted(sent)) if self.plan.mtp else message

    def _drafts_wanted(self, sent: InFlightBatch) -> list[int]:
        """Returns the MTP head's drafts to ask for after each chunk. Beside a prompt, none would be sent."""
        scheduler, speculator = self._scheduler, self._speculator
        if not speculator or scheduler.running > max(scheduler.decoding, 1):
            return []
        load = scheduler.running, scheduler.pace.micro_batches
        return [
            speculator.order(self._scheduled[sequence], *load)
            if sequence in sent.drafted or sequence in sent.sampled
            else 0
            for sequence in sent.batch.sequences
        ]

    def _hand_out(self, sent: InFlightBatch, result: BatchResult) -> None:
        """Retires a micro-batch, and gives each of its requests what the last stage found."""
        batch, rest = sent.batch, iter(result.samples)
        self._receive_chains(batch, result.chains)
        samples = {sequence: next(rest) for sequence in sent.sampled}
        logprobs = dict(zip(sent.wants_logprobs, result.prompt_logprobs, strict=True))
        non_finite = [batch.sequences[index] for index in result.non_finite_chunks]
        following = self._accept_drafts(sent, rest, non_finite)
        broken = [sequence for sequence in non_finite if sequence not in batch.draft_chunks]
        broken += [sequence for sequence, sample in samples.items() if sample is None]
        broken += [sequence for sequence, scored in logprobs.items() if None in scored]
        self._retire(batch, broken, _NOT_NUMBERS, report=result.report)
        for sequence in batch.sequences[batch.decodes :]:
            self._report_progress(sequence)
        for sequence, scored in logprobs.items():
            if state := self._scheduled.get(sequence):
                state.add_prompt_logprobs([each for each in scored if each])
        samples.update(following)
        for sequence in (*sent.finishing, *following):
            if state := self._scheduled.get(sequence):
                self._answer(state, samples.get(sequence), verifies=sequence in following)

    def _receive_chains(self, batch: Batch, chains: Iterable[DraftChain]) -> None:
        for chain in chains:
            sequence = batch.sequences[chain.chunk]
            is_rejected = sequence in batch.draft_chunks and batch.draft_chunks[sequence].rejected
            if (
                self._speculator
                and chain.tokens
                and not is_rejected
                and (state := self._scheduled.get(sequence))
            ):
                self._speculator.receive(state, chain)

    def _accept_drafts(
        self, sent: InFlightBatch, samples: Iterator[Sample | None], non_finite: list[Sequence]
    ) -> dict[Sequence, Sample]:
        """Hands out each sequence's right drafts, and returns the sample that follows them."""
        following = {}
        for sequence, count in sent.drafted.items():
            own = list(islice(samples, count))
            if sent.batch.draft_chunks[sequence].rejected:
                continue
            state = self._scheduled[sequence]
            if sequence in non_finite or not (kept := verify(sequence.drafts, own)):
                state.speculates = False
                self._scheduler.retract(sequence)
                continue
            *right, following[sequence] = kept
            for sample in right:
                if state.sequence is sequence:  # its constraint may have ended it
                    self._answer(state, sample, verifies=True)
        return following

    def _report_progress(self, sequence: Sequence) -> None:
        if (state := self._scheduled.get(sequence)) and state.on_progress and not state.prefilled:
            processed, seconds = sequence.done, time.perf_counter() - (state.began or 0.0)
            progress = PromptProgress(len(state.tokens), state.cached_tokens, processed, seconds)
            if sequence.running:
                self.outbox.append(partial(state.on_progress, progress))

    def _retire(
        self,
        batch: Batch,
        broken: list[Sequence],
        cause: str,
        kind: type = PipelineError,
        report: TransferReport | None = None,
    ) -> None:
        self._scheduler.retire(batch, broken, report)
        for sequence in broken:
            if state := self._scheduled.get(sequence):
                self.end(state, cause, kind)

    def _answer(self, state: RequestState, sample: Sample | None, *, verifies: bool) -> None:
        """Takes the sample that follows a request's last row, or None if the request asked for no token."""
        now = time.perf_counter()
        if not state.prefilled and state.on_prefill:
            prefill = Prefill(state.cached_tokens, state.began or now, now, state.prompt_logprobs)
            self.outbox.append(partial(state.on_prefill, prefill))
        state.prefilled = True
        if not sample or sample.token == NO_TOKEN:
            self.end(state, _NOTHING_ALLOWED if sample else None)
            return
        if self._isolator.suspects and len(state.tokens) > state.admitted_tokens:  # a decode has come through
            self._clear_suspect(state)
        chosen, logprob, top = sample
        if state.sequence and state.sequence.drafts and state.sequence.drafts[0] == chosen:
            state.accepted += 1
            self._counts["accepted_tokens"] += 1
        stops = chosen in state.request.stop_tokens
        token = _quick_token(
            (chosen, logprob, top, "stop" if stops else None, now, state.drafted, state.accepted)
        )
        if not state.masks or stops:
            self._extend(state, token)
        elif verifies or (state.sequence and state.sequence.draft_chunks):
            # With drafts in flight, the scheduler must hear of the token at once.
            try:
                mask = state.masks.advance(chosen)
            except BaseException as error:  # a panic in native code is not an Exception
                self.refuse(state, error)
            else:
                self.resume(state, token, mask)
        else:
            state.awaits_mask = True
            self.masks_due.append((state, token))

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
        timing = BatchTiming(
            sent.time, time.monotonic(), sent.batch.prompt_tokens, sent.batch.decode_rows, times
        )
        self._counts["prompt_tokens"] += timing.prompt_tokens
        self.busy_seconds = [busy + own.busy for busy, own in zip(self.busy_seconds, times, strict=True)]
        seconds, taken = self._seconds, timing.returned - max(timing.sent, self._last_return)
        self._last_return = timing.returned
        seconds["pool"] += sum(own.pool_busy for own in times)
        seconds["working"] += taken
        seconds["prefill"] += taken if timing.prompt_tokens else 0
        seconds["decode"] += taken if timing.decode_tokens else 0
        return timing
