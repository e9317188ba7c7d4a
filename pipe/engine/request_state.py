"""One request, from its submission to its end: what the last stage is asked about it, and what it has got."""

import secrets
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pipe.engine.masks import Masks
from pipe.engine.speculation.ngram import NgramProposer
from pipe.errors import PipelineError
from pipe.planning.plan import Plan
from pipe.program.batch import Chunk
from pipe.protocol.messages import PromptLogprobRequest, SampleRequest, pack_sampling
from pipe.protocol.request import Prefill, PromptToken, Request, Token
from pipe.protocol.sizes import mask_bytes, score_bytes
from pipe.scheduler.sequence import Sequence

Event = Token | PipelineError
Listener = Callable[[Event], None]
OnPrefill = Callable[[Prefill], None]

# A named tuple's own constructor is written in Python.
_quick_sample_request = partial(tuple.__new__, SampleRequest)


class RequestState:
    def __init__(self, request: Request, listener: Listener, on_prefill: OnPrefill | None) -> None:
        self.request, self.listener, self.on_prefill = request, listener, on_prefill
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
        self.ngram = NgramProposer()
        self.drafted = self.accepted = 0
        self.breaks = 0  # in a row, with it in flight and no further than before
        self._furthest = (0, 0)  # its tokens and computed rows at such a break
        self._prompt_tokens = len(self.tokens)  # the caller may go on using its list
        sampling = request.sampling
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._sampling = pack_sampling(replace(sampling, seed=seed))
        self._recent = sampling.repeat_last_n if sampling.penalizes else 0
        self._banned = list(request.stop_tokens) if request.ignore_eos else []
        self._biases = list(request.logit_bias.items())

    def longest(self, context: int) -> int:
        """Prompt and answer together."""
        most = self.request.max_tokens
        return context if most is None else min(self._prompt_tokens + most, context)

    def new_sequence(self, plan: Plan) -> Sequence:
        mask = mask_bytes(plan.vocab_size) if self.request.constraint else 0
        ids = min(self._recent, self.longest(plan.context)) + len(self._banned)
        size = score_bytes(ids, len(self._biases), mask)
        caches = self.request.cache_prompt and plan.cache_prompt
        self.sequence = Sequence(self.tokens.copy(), caches, self._echoed(), size, self.request.cache_scope)
        self.admitted_tokens = len(self.tokens)
        return self.sequence

    def count_break(self) -> None:
        """One more token is no progress: a replay gives it, even if every decode breaks the pipeline."""
        tokens, rows = len(self.tokens), self.sequence.done if self.sequence else 0
        most_tokens, most_rows = self._furthest
        further = rows > most_rows if tokens == most_tokens else tokens > most_tokens + 1
        self.breaks = 1 if further else self.breaks + 1
        self._furthest = max(self._furthest, (tokens, rows))

    def score(self, row: int) -> SampleRequest:
        recent = self.tokens[-self._recent :] if self._recent else []
        logprobs = self.request.logprobs
        return _quick_sample_request(
            (row, len(self.tokens), self._sampling, recent, self._banned, logprobs, self._biases, self.mask)
        )

    def score_after(self, score: SampleRequest, drafts: list[int]) -> SampleRequest:
        """What `score` would be so many rows on, if the drafts were right."""
        recent = (score.recent + drafts)[-self._recent :] if self._recent else []
        mask = self.masks.after(len(drafts)) if self.masks and drafts else score.mask
        return score._replace(
            row=score.row + len(drafts), position=score.position + len(drafts), recent=recent, mask=mask
        )

    def echo(self, chunk: Chunk, first_row: int) -> PromptLogprobRequest | None:
        """For the rows of a chunk whose next token is part of the prompt, and not rated yet."""
        first, stop = max(chunk.start, self._echoed()), chunk.start + len(chunk.tokens)
        tokens = self.tokens[first + 1 : min(stop + 1, self._prompt_tokens)]
        best = self.request.prompt_logprobs
        return (
            PromptLogprobRequest(first_row + first - chunk.start, tokens, best)
            if tokens and best is not None
            else None
        )

    def add_prompt_logprobs(self, rated: list[PromptToken]) -> None:
        self.prompt_logprobs += rated
        if self.sequence:
            self.sequence.reusable = self._echoed()

    def _echoed(self) -> int:
        """The first row that has yet to be rated."""
        rated = len(self.prompt_logprobs)
        pending = self.request.prompt_logprobs is not None and rated < self._prompt_tokens - 1
        return rated if pending else sys.maxsize
