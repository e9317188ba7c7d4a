"""This steers an MTP head with random weights, and checks its logits against transformers'."""

import numpy as np

from pipe.engine.speculation import speculator
from pipe.engine.speculation.policy import Stride
from pipe.engine.speculation.proposers import NgramProposer, Proposal
from pipe.settings.sampling import SamplingParams
from pipe.worker import mtp
from tests.support.models.mtp import expected_head_logits
from tests.support.pipelines import answer

SAMPLED = SamplingParams(seed=3, temperature=1.3, top_k=0, repeat_penalty=1.05, repeat_last_n=6)


class SteeredHead:
    """The head drafts the answer's own tokens, but at the `wrong` positions. All of its drafts are sent."""

    def __init__(self, monkeypatch, rows=3):
        self.chains, self._text, self._wrong, self._latest = [], [], (), None
        self._sample, self.confidence = mtp.sample_draft, lambda position: 1.0
        monkeypatch.setattr(mtp, "sample_draft", self._draft)
        monkeypatch.setattr(
            speculator, "best_stride", lambda chance, costs, room: Stride(rows, min(room.chunks, 2))
        )
        monkeypatch.setattr(NgramProposer, "propose", lambda *_: Proposal(0.0, []))

    def ask(self, coordinator, prompt, max_tokens, wrong=range(0, 999, 5), **request):
        """The answers without drafts and with them. The first neither uses nor leaves a prefix."""
        request = {"prompt": prompt, "max_tokens": max_tokens, "logprobs": 2, "sampling": SAMPLED} | request
        plain = answer(coordinator, **request | {"speculate": False, "cache_prompt": False})
        self._text, self._wrong, self.chains = prompt + [token[0] for token in plain], wrong, []
        return plain, answer(coordinator, **request)

    @property
    def text(self):
        return self._text

    def check(self, case, most=3):
        """Compares the first chain and the last ones, so many in all."""
        # The KV cache is in float16, and DeepSeek V4's experts round their inputs to int8.
        tolerance = 0.1 if case == "deepseek4" else 0.02
        chains = [each for each in self.chains if each[1][0] == self._text[each[0]]]
        assert max(len(tokens) for _, tokens, _ in chains) > 1
        for position, tokens, logits in [chains[0], *chains[1:][1 - most :]]:
            expected = expected_head_logits(case, self._text[: position + 1], tokens[1:])
            np.testing.assert_allclose(logits, np.array(expected)[:, : len(logits[0])], atol=tolerance)

    def _draft(self, logits, earlier, token):
        if earlier is not self._latest:
            self.chains.append((earlier.position, [], []))
        self.chains[-1][1].append(token)
        self.chains[-1][2].append(logits.copy())
        self._latest, draft, _ = self._sample(logits, earlier, token)
        if (position := self._latest.position) < len(self._text):
            draft = self._text[position]
            draft = abs(draft - 1) if position in self._wrong else draft
        return self._latest, draft, self.confidence(position)
