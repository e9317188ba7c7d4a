"""This says how much RAM a plan leaves for requests, and whether the process has outgrown its part."""

import ctypes
import mmap
import sys
from pathlib import Path
from typing import Any

from launch.frontend.options import GenerationOptions
from pipe.planning.cost.process_memory import SANDBOX_BYTES, grammar_bytes, prefix_cache_bytes, request_bytes
from pipe.planning.plan import Plan

_BYTES_PER_SCHEMA_VALUE, _BYTES_PER_GBNF_CHARACTER = 8 << 10, 256  # while they are compiled
_SERVER_BYTES = 4 << 20  # that the process adds once it has planned: modules, threads and rings
_BEYOND_A_DEFAULT_BUDGET = 32 << 20
_TRIM_WITHIN_BYTES = 4 << 20


def process_bytes() -> tuple[int, int]:
    """Returns this process's resident memory, and its allocated memory, touched or not."""
    pages = Path("/proc/self/statm").read_bytes().split()
    return int(pages[1]) * mmap.PAGESIZE, int(pages[5]) * mmap.PAGESIZE


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl has none
        trim(0)


class RequestBudget:
    """This is the RAM budget for request bodies, queued prompts, grammars and the chat template's work."""

    def __init__(self, plan: Plan) -> None:
        self._at_start, _ = process_bytes()
        self.kept_grammar: tuple[int, int] | None = None  # which one, and its bytes
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """Takes the plan that now runs, which a recovery may have changed."""
        self.plan = plan
        self.spare = plan.home.ram_bytes - plan.most_ram()
        index = grammar_bytes(plan.vocab_size)
        self.bytes = request_bytes(plan.context) + self.spare - (index if index <= self.spare else 0)
        self._most_resident = self._own_part(plan) + (0 if plan.settings.ram else _BEYOND_A_DEFAULT_BUDGET)

    @property
    def most_for_a_grammar(self) -> int:
        return self.bytes // 2

    def measure(self) -> tuple[int, int]:
        """Returns by how much this process may still grow, and its allocated memory."""
        resident, allocated = process_bytes()
        if resident > self._most_resident - _TRIM_WITHIN_BYTES:  # some of it may have been freed
            trim_heap()
            resident, allocated = process_bytes()
        return self._most_resident - resident, allocated

    def _own_part(self, plan: Plan) -> int:
        """Returns this process's part of the budget. A larger program that it belongs to adds its own."""
        growth = _SERVER_BYTES + prefix_cache_bytes(plan.context) + request_bytes(plan.context) + self.spare
        if plan.runtime == "ray":
            return self._at_start + growth + plan.draft_bytes(0)
        if any(stage.backend != "cpu" for stage in plan.stages):
            return sys.maxsize  # what CUDA's and torch's libraries take is only assumed
        model = plan.most_ram() - plan.home.process_bytes
        return max(plan.home.ram_bytes - SANDBOX_BYTES, self._at_start + growth + model)


def compiling_bytes(options: GenerationOptions) -> int:
    """Returns the most that compiling their schema, tools or grammar takes. Under half of it stays."""
    values = count_values([options.schema or {}, *options.tools], sys.maxsize) - 1
    return _BYTES_PER_SCHEMA_VALUE * values + _BYTES_PER_GBNF_CHARACTER * len(options.gbnf or "")


def count_values(parsed: Any, limit: int) -> int:
    """Counts the values in all lists and objects, but no further than is needed to pass the limit."""
    level, count = [parsed], 0
    while level and (count := count + sum(map(len, level))) <= limit:
        level = containers_in(level)
    return count


def containers_in(level: list[Any]) -> list[Any]:
    children = (node.values() if isinstance(node, dict) else node for node in level)
    return [child for group in children for child in group if isinstance(child, (dict, list))]
