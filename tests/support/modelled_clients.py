"""Requests to a dispatcher whose stages are modelled."""

import random

from pipe.engine.dispatcher import Dispatcher
from pipe.engine.request_state import Job
from pipe.errors import PipelineError
from pipe.program.batch import Window
from pipe.protocol.request import Request
from tests.support.modelled_stages import VOCABULARY, ModelledPipeline, modelled_plan, true_results

KINDS = {
    "full": {},
    "sliding": {"window": Window(50, chunked=False)},
    "chunked": {"window": Window(40, chunked=True)},
    "recurrent": {"snapshots": 2},
}


class Client:
    def __init__(self, dispatcher, prompt, max_tokens, **request):
        self.prompt, self.events, self.prefills = prompt, [], []
        request = Request(prompt=prompt, max_tokens=max_tokens, **request)
        self.job = Job(request, self.events.append, self.prefills.append)
        dispatcher.add(self.job)

    @property
    def error(self):
        return next((str(event) for event in self.events if isinstance(event, PipelineError)), None)

    @property
    def tokens(self):
        return self.events[:-1] if self.error else self.events

    @property
    def text(self):
        return self.prompt + [token.id for token in self.tokens]

    def check(self, plan):
        results = true_results(plan, self.text)
        assert [token.logprob for token in self.tokens] == results[len(self.prompt) - 1 : -1]
        assert not any(token.finish for token in self.tokens[:-1])
        assert len(self.prefills) == 1 if self.tokens else len(self.prefills) <= 1
        if self.prefills and self.job.request.prompt_logprobs is not None:
            assert [each.logprob for each in self.prefills[0].logprobs] == results[: len(self.prompt) - 1]


def modelled(base, **sizes):
    return ModelledPipeline(Dispatcher(modelled_plan(base, **sizes), lambda job, token: None))


def ask(pipeline, prompt, max_tokens=3, **request):
    client = Client(pipeline.dispatcher, prompt, max_tokens, **request)
    pipeline.drain()
    client.check(pipeline.plan)
    return client


def text(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def shapes(headers):
    return [[(start, len(tokens)) for tokens, start, _ in header["chunks"]] for header in headers]
