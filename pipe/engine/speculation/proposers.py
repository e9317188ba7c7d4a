"""A proposer is a source of drafts. To add one, give it a class and list it in `make_proposers`."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from pipe.engine.request_state import RequestState
from pipe.engine.speculation.draft_model import Drafter, DraftModelTrial
from pipe.planning.plan import Plan
from pipe.protocol.messages import BatchTiming


class Proposal(NamedTuple):
    """A proposal holds the tokens that are expected to follow all that a request has."""

    chance: float  # that each is right, if those before it are
    tokens: list[int]


class Proposer(ABC):
    """The speculator asks every proposer, and takes the likeliest proposal. No method may block.

    `lone` is the request that runs alone, if there is one and it takes drafts.
    """

    @abstractmethod
    def propose(self, state: RequestState, count: int) -> Proposal:
        """Returns up to `count` tokens."""

    def prepare(self, lone: RequestState | None) -> None:  # noqa: B027
        """Lets it start work before micro-batches are made, during prefill too."""

    def observe(self, timing: BatchTiming, lone: RequestState | None) -> None:  # noqa: B027
        """Tells it of a micro-batch whose tokens have been handed out."""


class NgramProposer(Proposer):
    """This proposes from a request's own context."""

    def propose(self, state: RequestState, count: int) -> Proposal:
        state.ngram.follow(state.tokens)
        return Proposal(state.ngram.chance, state.ngram.drafts(state.tokens, count))


class DraftModelProposer(Proposer):
    """This proposes from a draft model, which serves a request that runs alone while timing shows a gain."""

    def __init__(self, plan: Plan, drafter: Drafter) -> None:
        assert plan.speculation
        self._drafter, self._trial, self._context = drafter, DraftModelTrial(), plan.context
        # One row more, for the token that the last chunk gives by itself, and one for the next chunk.
        self._ahead = (plan.workers + 1) * plan.speculation.rows
        self._latest: tuple[RequestState, int, float] | None = None  # the lone request, its length, and when

    def propose(self, state: RequestState, count: int) -> Proposal:
        return Proposal(self._drafter.chance, self._drafter.drafts(count))

    def prepare(self, lone: RequestState | None) -> None:
        if self._trial.on and lone:
            self._drafter.follow(lone, min(len(lone.tokens) + self._ahead, lone.most_fed(self._context)))
        else:
            self._drafter.rest()

    def observe(self, timing: BatchTiming, lone: RequestState | None) -> None:
        before, self._latest = self._latest, (lone, len(lone.tokens), timing.returned) if lone else None
        if lone and before and before[0] is lone and not timing.prompt_tokens:
            self._trial.observe(len(lone.tokens) - before[1], timing.returned - before[2])


def make_proposers(plan: Plan, drafter: Drafter | None) -> list[Proposer]:
    return [NgramProposer(), *([DraftModelProposer(plan, drafter)] if drafter else [])]
