"""This proposes the drafts that the last stage's MTP head has sent, and says how many to ask it for."""

from bisect import bisect
from collections.abc import Callable, Sequence
from statistics import geometric_mean

from pipe.engine.request_state import RequestState
from pipe.engine.speculation.policy import Odds
from pipe.engine.speculation.proposers import Proposal, Proposer
from pipe.protocol.messages import DraftChain
from pipe.protocol.sizes import MAX_CHAIN
from pipe.scheduler.prefix_cache import common_length

# A head's confidence is only a hint, so each range of it learns how often its drafts are right.
_CONFIDENCES, _PRIORS = (0.3, 0.6, 0.85), (0.3, 0.5, 0.7, 0.8)
_PRIOR_MISSES = 0.5  # of each range; few, since a head that does not pay gives few drafts to learn from
_PRIOR = 0.7  # of all drafts together
# While drafts do not pay, one in so many passes still gets one. Those are few, so each counts for more.
_PROBE_PERIOD, _PROBES_REMEMBERED = 32, 8
_TIME_GAIN = 0.1


class MtpProposer(Proposer):
    """This learns how often the head is right and how long it takes, over all requests."""

    def __init__(self, planned_seconds: float) -> None:
        self._seconds, self._idle_passes = planned_seconds, 0
        self._odds, self._odds_by_confidence = Odds(_PRIOR), [Odds(prior, _PRIOR_MISSES) for prior in _PRIORS]

    def propose(self, state: RequestState, count: int) -> Proposal:
        self._learn(state)
        chain = state.chains[-1] if state.chains else None
        if not chain or (known := len(state.tokens) - chain.position) < 0:
            return Proposal(0.0, [])
        chances = (self._odds_of(each).chance for each in chain.confidences[known : known + count])
        return Proposal(geometric_mean(chances), chain.tokens[known : known + count])

    def order(self, rival: float, worth_drafting: Callable[[float, float], int]) -> int:
        """Returns how many drafts to ask for, if another proposer's are right with the chance `rival`.

        The policy says how many are `worth_drafting`, for a chance and the seconds that each takes.
        """
        wanted = worth_drafting(self._odds.chance, self._seconds) if self._odds.chance > rival else 0
        self._idle_passes = 0 if wanted else (self._idle_passes + 1) % _PROBE_PERIOD
        if wanted or self._idle_passes:
            return min(wanted, MAX_CHAIN)
        for odds in (self._odds, *self._odds_by_confidence):
            odds.forget(_PROBES_REMEMBERED)
        return 1

    def receive(self, state: RequestState, chain: DraftChain) -> None:
        self._learn(state)
        state.chains.append(chain)

    def time(self, chains: Sequence[DraftChain], seconds: float) -> None:
        """Learns from the chains of one micro-batch, which grew side by side."""
        if steps := max(len(chain.tokens) for chain in chains):
            self._seconds += _TIME_GAIN * (seconds / steps - self._seconds)

    def _learn(self, state: RequestState) -> None:
        """Counts and drops the chains that the answer has either passed or left."""
        for chain in state.chains.copy():
            answer = state.tokens[chain.position : chain.position + len(chain.tokens)]
            right = common_length(chain.tokens, answer)
            if right < len(answer) or right == len(chain.tokens):
                state.chains.remove(chain)
                for index, confidence in enumerate(chain.confidences[: right + 1]):
                    self._odds.count(index < right)
                    self._odds_of(confidence).count(index < right)

    def _odds_of(self, confidence: float) -> Odds:
        return self._odds_by_confidence[bisect(_CONFIDENCES, confidence)]
