"""A request's state lasts from its submission to its end, through preemptions and replays."""

import secrets
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pipe.engine.masks import Masks
from pipe.engine.speculation.ngram import NgramMatcher
from pipe.errors import PipelineError
from pipe.planning.plan import Plan
from pipe.program.batch import Chunk
from pipe.protocol.messages import DraftChain, PromptLogprobRequest, SampleRequest, pack_sampling
from pipe.protocol.request import Prefill, PromptProgress, PromptToken, Request, Token
from pipe.protocol.sizes import mask_bytes, sample_request_bytes
from pipe.scheduler.sequence import Sequence

Event = Token | PipelineError
Listener = Callable[[Event], None]
OnPrefill = Callable[[Prefill], None]
OnProgress = Callable[[PromptProgress], None]

# A named tuple's own constructor is written in Python.
_quick_sample_request = partial(tuple.__new__, SampleRequest)


class RequestState:
    """This holds what a request has got so far, and makes what the last stage is asked about it."""

    def __init__(
        self,
        request: Request,
        listener: Listener,
        on_prefill: OnPrefill | None,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.request, self.listener = request, listener
        self.on_prefill, self.on_progress = on_prefill, on_progress
        self.tokens = list(request.prompt)
        self.sequence: Sequence | None = None  # while the scheduler has it
        self.admitted_tokens = 0  # that this sequence began with
        self.mask: bytes | None = None  # for the next token
        self.awaits_mask = request.constraint is not None
        self.began: float | None = None
        self.cached_tokens = 0
        self.prefilled = False
        self.prompt_logprobs: list[PromptToken] = []
        self.speculates = request.speculate
        self.masks: Masks | None = None  # once it is added, if it has a constraint
        self.ngram = NgramMatcher()
        self.chains: list[DraftChain] = []  # of the MTP head, that may yet be right
        self.drafted = self.accepted = 0
        self._prompt_tokens = len(self.tokens)  # the caller may go on using its list
        sampling = request.sampling
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._sampling = pack_sampling(replace(sampling, seed=seed))
        self._recent = sampling.repeat_last_n if sampling.penalizes else 0
        self._banned = list(request.stop_tokens) if request.ignore_eos else []
        self._biases = list(request.logit_bias.items())

    def longest(self, context: int) -> int:
        """Returns the most tokens that its prompt and answer may have together."""
        most = self.request.max_tokens
        return context if most is None else min(self._prompt_tokens + most, context)

    def most_fed(self, context: int) -> int:
        """Returns the most tokens that can go through the stages: an answer's last token never does."""
        return self.longest(context) - 1

    def new_sequence(self, plan: Plan) -> Sequence:
        """Returns what the scheduler is given, at first and at each replay."""
        mask = mask_bytes(plan.vocab_size) if self.request.constraint else 0
        ids = min(self._recent, self.longest(plan.context)) + len(self._banned)
        size = sample_request_bytes(ids, len(self._biases), mask)
        caches = self.request.cache_prompt and plan.cache_prompt
        self.sequence = Sequence(
            self.tokens.copy(), caches, self._first_unrated_row(), size, self.request.cache_scope
        )
        self.admitted_tokens = len(self.tokens)
        return self.sequence

    def sample_request(self, row: int) -> SampleRequest:
        """Returns the request for its next token, which follows that row of a micro-batch."""
        recent = self.tokens[-self._recent :] if self._recent else []
        logprobs = self.request.logprobs
        return _quick_sample_request(
            (row, len(self.tokens), self._sampling, recent, self._banned, logprobs, self._biases, self.mask)
        )

    def sample_request_after(self, first: SampleRequest, drafts: list[int]) -> SampleRequest:
        """Returns what `first` would be so many rows on, if the drafts were right."""
        recent = (first.recent + drafts)[-self._recent :] if self._recent else []
        mask = self.masks.after(len(drafts)) if self.masks and drafts else first.mask
        return first._replace(
            row=first.row + len(drafts), position=first.position + len(drafts), recent=recent, mask=mask
        )

    def prompt_logprob_request(self, chunk: Chunk, first_row: int) -> PromptLogprobRequest | None:
        """Returns the request for those rows of a chunk whose next prompt token lacks its log-probability."""
        first, stop = max(chunk.start, self._first_unrated_row()), chunk.stop
        tokens = self.tokens[first + 1 : min(stop + 1, self._prompt_tokens)]
        best = self.request.prompt_logprobs
        return (
            PromptLogprobRequest(
                first_row + first - chunk.start, tokens, best, self.request.prompt_distributions
            )
            if tokens and best is not None
            else None
        )

    def add_prompt_logprobs(self, scored: list[PromptToken]) -> None:
        self.prompt_logprobs += scored
        if self.sequence:
            self.sequence.reusable = self._first_unrated_row()

    def _first_unrated_row(self) -> int:
        """Returns the first row whose next prompt token still needs its log-probability."""
        scored = self.request.unscored_tokens - 1 + len(self.prompt_logprobs)
        pending = self.request.prompt_logprobs is not None and scored < self._prompt_tokens - 1
        return scored if pending else sys.maxsize
