"""This keeps requests within the RAM that the plan leaves for them, and gives freed memory back.

The costs are upper bounds of measured ones. bench/traffic.py checks their sum against the real peak.
"""

import asyncio
import ctypes
import gc
import logging
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

from starlette.exceptions import HTTPException

from launch.frontend.budget import RequestBudget, trim_heap
from launch.frontend.generation import Generation
from launch.frontend.options import PreparedRequest
from pipe.protocol.request import Request
from pipe.units import format_size

Result = TypeVar("Result")

IDLE_SECONDS = 1.0
CONNECTION_BYTES, MOST_FOR_CONNECTIONS = 32 << 10, 1 / 4
GROWTH_TOKENS = 16  # an answer is counted again after so many

_REQUEST_BYTES, _CHOICE_BYTES = 32 << 10, 8 << 10
# For each byte of a body. With one emoji, Python takes four bytes for every character of a text.
_RECEIVED, _PARSED = 2, 4
_TEMPLATED = 34  # half of it in the template's process
_MERGED = 40  # by BPE, if all is one word. It gives up on one that surely overfills the context
_MOST_BYTES_PER_TOKEN = 32
_LOOKED_UP = 100
_BYTES_PER_ITEM, _BYTES_PER_PARSED_ITEM = 450, 256
_BYTES_PER_PROMPT_TOKEN, _BYTES_PER_NEW_TOKEN, _BYTES_PER_LOGPROB = 56, 400, 800
_FIRST_SCORED_TOKENS = 128  # whose log-probabilities count from the start
_BYTES_PER_MATCHER = 1 << 20  # that is running; one that grows far beyond that watches the RAM itself
_MOST_FOR_QUEUE = 1 / 2  # the rest is for preparing requests, and for answers to grow into
_WORTH_TRIMMING = 4 << 20
_ADVICE = "raise --ram, or lower -c or --expert-cache"
_M_ARENA_MAX = -8

log = logging.getLogger("pipe")


def share_one_arena() -> None:
    """Limits glibc to one malloc arena. Call it before threads start.

    glibc would give each thread an arena that keeps its own high-water mark. Python's threads take turns
    anyway.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


class Store(Protocol):
    """A store holds what earlier requests have left, and gives it up if a later one needs the RAM."""

    bytes: int

    def drop_oldest(self) -> None: ...


class RequestMemory:
    """This adds up what all open requests take. Only the server's thread uses it."""

    def __init__(self, budget: RequestBudget, most_connections: int, stores: Collection[Store]) -> None:
        self.budget, self._most_connections, self._stores = budget, most_connections, stores
        self.shares: set[Share] = set()
        self.held = 0  # by the shares, for as long as they are open
        self.in_work = 0  # by those that are being prepared
        self.grammars: Counter[tuple[Hashable, int]] = Counter()  # the answers of each, by its key and bytes
        self._working = 0
        self._next_in_line, self._work_done = asyncio.Lock(), asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def most_connections(self) -> int:
        return min(self._most_connections, int(MOST_FOR_CONNECTIONS * self.budget.bytes) // CONNECTION_BYTES)

    @property
    def limit(self) -> int:
        return self.budget.bytes - self.most_connections * CONNECTION_BYTES

    @property
    def used(self) -> int:
        """Returns what is held, with each grammar once, and a matcher for each answer that may run."""
        running = min(self.grammars.total(), self.budget.plan.parallel)
        # The last one is kept for the next request. One that is alone gets its place if need be.
        kept = [self.budget.kept_grammar] if self.budget.kept_grammar and len(self.shares) > 1 else []
        grammars = sum(size for _, size in {*self.grammars, *kept}) + running * _BYTES_PER_MATCHER
        return self.held + sum(store.bytes for store in self._stores) + grammars

    @contextmanager
    def share(self) -> Iterator["Share"]:
        self.shares.add(share := Share(self))
        try:
            share.hold(_REQUEST_BYTES)
            yield share
        finally:
            share.release()
            self.shares.remove(share)
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._trim_if_idle)

    async def work(self, size: int, function: Callable[[], Result]) -> Result:
        """Runs a function that takes `size` bytes on a thread, once other such work has left room."""
        async with self._next_in_line:  # or small work would keep large work waiting
            self.make_room(size)
            while self.used + self.in_work + size > self.limit:
                if not self._working:
                    raise self.refusal(size)
                self._work_done.clear()
                await self._work_done.wait()
        self._working, self.in_work = self._working + 1, self.in_work + size
        try:
            return await asyncio.to_thread(function)
        finally:
            self._working, self.in_work = self._working - 1, self.in_work - size
            self._work_done.set()
            if size > _WORTH_TRIMMING:
                asyncio.get_running_loop().call_soon(trim_heap)

    def make_room(self, size: int) -> None:
        """Shrinks the largest stores for a lone request that only they keep out: no retry would help it."""
        excess, stores = self.used + size - self.limit, self._stores
        if len(self.shares) == 1 and 0 < excess <= sum(store.bytes for store in stores):
            while self.used + size > self.limit:
                max(stores, key=lambda store: store.bytes).drop_oldest()

    def refusal(self, size: int) -> HTTPException:
        """Returns a 429 if `size` bytes could be had at another time, and else a 413."""
        limit = format_size(self.limit)
        if size <= self.limit and len(self.shares) > 1:
            message = f"open requests fill the {limit} of RAM that the plan leaves for them; {_ADVICE}"
            return HTTPException(429, message, {"Retry-After": "1"})
        # Clients that can shorten a conversation look for the first words.
        return HTTPException(
            413,
            f"the prompt is too long: this request takes more than the {limit} of RAM that the plan leaves "
            f"for requests. Send less, or {_ADVICE}",
        )

    def _trim_if_idle(self) -> None:
        """Trims the heap. glibc keeps freed memory, of which grammars and large bodies leave megabytes."""
        if not self.shares:
            gc.collect()  # asyncio leaves each closed connection in a cycle
            trim_heap()


class Share:
    """A share is what one request takes, from its first byte to its last. It raises 429 or 413 for more."""

    def __init__(self, memory: RequestMemory) -> None:
        self._memory, self._held = memory, 0
        self._grammars: Counter[tuple[Hashable, int]] = Counter()
        self._counted: dict[Generation, int] = {}  # the bytes of each answer's tokens

    def hold(self, size: int) -> None:
        memory = self._memory
        self._add(size)
        memory.make_room(0)
        is_alone = len(memory.shares) == 1
        most = (
            memory.limit if is_alone else min(_MOST_FOR_QUEUE * memory.limit, memory.limit - memory.in_work)
        )
        if memory.used > most or (not is_alone and memory.budget.measure()[0] < 0):
            raise memory.refusal(self._held)

    def hold_body(self, size: int) -> None:
        """Counts more bytes of the body, unless it could never be prepared."""
        if _TEMPLATED * size > self._memory.limit:
            raise self._memory.refusal(_TEMPLATED * size)
        self.hold(_RECEIVED * size)

    def hold_recalled(self, size: int) -> None:
        """Counts the history that a request has taken from the store, as if its body had held it."""
        self.hold(_PARSED * size)

    async def parse(self, size: int, items: int, function: Callable[[], Result]) -> Result:
        parsed = await self._memory.work(_TEMPLATED // 2 * size + _BYTES_PER_ITEM * items, function)
        self.hold((_PARSED - _RECEIVED) * size + _BYTES_PER_PARSED_ITEM * items)
        return parsed

    async def prepare(self, size: int, items: int, grammar: int, function: Callable[[], Result]) -> Result:
        merged = min(size, _MOST_BYTES_PER_TOKEN * self._memory.budget.plan.context)
        text = (_TEMPLATED - _PARSED) * size + _BYTES_PER_PARSED_ITEM * items
        # The prompt is tokenized before the grammar is compiled.
        return await self._memory.work(text + max(_MERGED * merged, grammar), function)

    async def look_up(self, size: int, items: int, function: Callable[[], Result]) -> Result:
        return await self._memory.work(_LOOKED_UP * size + _BYTES_PER_ITEM * items, function)

    def hold_requests(self, requests: Sequence[PreparedRequest]) -> None:
        self._grammars = Counter(prepared.grammar for prepared in requests if prepared.grammar)
        self._memory.grammars += self._grammars
        self.hold(sum(_bytes_at_start(prepared.request) for prepared in requests))

    def count_tokens(self, generation: Generation) -> None:
        """Counts an answer as it grows, and ends it if RAM has run out."""
        request = generation.request
        tokens = len(generation.tokens)
        size = tokens * _BYTES_PER_NEW_TOKEN + max(tokens - _FIRST_SCORED_TOKENS, 0) * _logprob_bytes(request)
        if self in self._memory.shares and not generation.ended:
            self._add(size - self._counted.get(generation, 0))
            self._counted[generation] = size
            if self._memory.used > self._memory.limit:
                log.warning("an answer was cut short, since open requests fill the RAM that --ram leaves")
                generation.cancel()

    def release(self) -> None:
        self._add(-self._held)
        self._memory.grammars -= self._grammars
        self._counted.clear()

    def _add(self, size: int) -> None:
        self._held += size
        self._memory.held += size


def _bytes_at_start(request: Request) -> int:
    """Returns what an answer takes before it grows."""
    scored = (
        _FIRST_SCORED_TOKENS if request.max_tokens is None else min(request.max_tokens, _FIRST_SCORED_TOKENS)
    )
    scored += 0 if request.prompt_logprobs is None else len(request.prompt)
    biases = _BYTES_PER_PARSED_ITEM * len(request.logit_bias)
    prompt = _BYTES_PER_PROMPT_TOKEN * len(request.prompt)
    return _CHOICE_BYTES + prompt + biases + scored * _logprob_bytes(request)


def _logprob_bytes(request: Request) -> int:
    return 0 if request.logprobs is None else _BYTES_PER_LOGPROB * (request.logprobs + 1)
