"""This compiles what a request asks of its answer into the grammar that holds the model to it."""

import logging
import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

from launch.frontend.budget import RequestBudget, compiling_bytes
from launch.frontend.options import GenerationOptions
from pipe.errors import InputError
from pipe.planning.cost.process_memory import grammar_bytes
from pipe.text.parsing.answer_formats import ReasoningFormat, ToolFormat
from pipe.text.parsing.tools import Tool
from pipe.text.tokenizer.tokenizer import Tokenizer
from pipe.units import format_size

if TYPE_CHECKING:
    from pipe.text.grammar.matcher import GrammarCompiler, Matcher


class CannotContinue(InputError):
    """This error says that the message to be continued already breaks the grammar."""

    def __init__(self) -> None:
        super().__init__(
            "the last message is to be continued, but it does not start as the response_format or the tools "
            "say that the answer must"
        )


class Grammars:
    """This compiles grammars for one model. It imports llguidance at first use. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, budget: RequestBudget) -> None:
        self._tokenizer, self._budget = tokenizer, budget
        self._lock = threading.Lock()
        self._indexed: GrammarCompiler | None = None
        self._last: tuple[str, Matcher] | None = None

    @property
    def lack_of_ram(self) -> str | None:
        """Returns why the plan leaves too little RAM for grammars, or None if it leaves enough."""
        needed, spare = grammar_bytes(self._tokenizer.size), self._budget.spare
        if needed <= spare:
            return None
        return (
            f"enforcing JSON, a grammar or a tool call takes {format_size(needed)} of RAM, and the plan "
            f"leaves {format_size(spare)} of its budget. Raise --ram, or lower -c or --expert-cache"
        )

    @property
    def markers(self) -> Collection[int]:
        """Returns the control tokens that a grammar takes for text."""
        return self._compiler().markers

    def plain(self, options: GenerationOptions) -> "Matcher | None":
        """Returns the matcher for an answer that has no reasoning and no calls, or None if it is free."""
        if options.gbnf is None and options.schema is None:
            return None
        compiler = self._compiler()
        from pipe.text.grammar.gbnf import lark_from_gbnf
        from pipe.text.grammar.grammars import answer_grammar

        def compile_it() -> "Matcher":
            if options.gbnf is not None:
                return compiler.compile(lark_from_gbnf(options.gbnf, self._tokenizer))
            return compiler.compile(answer_grammar(options.schema))

        return self._compiled(options, repr((options.gbnf, options.schema)), compile_it)

    def chat(
        self, options: GenerationOptions, reasoning: ReasoningFormat | None, form: ToolFormat, begun: str
    ) -> "Matcher | None":
        """Returns the matcher for a chat answer, or None if it is free.

        `begun` is the start of the answer that the prompt holds.
        """
        tools = [Tool.from_openai(tool) for tool in options.tools]
        if options.gbnf is not None:
            if tools:
                raise InputError("grammar and tools cannot go together")
            return self.plain(options)
        names = options.allowed_tools
        allowed = [tool for tool in tools if names is None or tool.name in names]
        is_free = options.schema is None and not options.requires_call
        is_promised = allowed != tools or any(tool.strict for tool in tools)
        if is_free and not is_promised and (not tools or self._is_impossible):
            return None
        if is_free and not is_promised and (problem := self._lack_of_ram_for(options)):
            logging.getLogger("pipe").warning("a request's tool calls go unchecked: %s", problem)
            return None
        compiler = self._compiler()
        from pipe.text.grammar.grammars import AllowedCalls, compile_answer

        calls = (
            AllowedCalls(form, allowed, options.requires_call, options.parallel_calls) if allowed else None
        )
        compile_lark = partial(compiler.compile, free_text=is_free, lenient=is_free and not is_promised)

        def compile_it() -> "Matcher":
            matcher = compile_answer(compile_lark, options.schema, calls, reasoning)
            if begun and (not matcher.take(compiler.encode(begun)) or matcher.finished):
                raise CannotContinue
            return matcher.shared() if begun else matcher

        return self._compiled(options, repr((options.schema, calls, is_promised, begun)), compile_it)

    def _compiled(
        self, options: GenerationOptions, key: str, compile_it: Callable[[], "Matcher"]
    ) -> "Matcher":
        """Returns a new matcher. The last grammar is kept, since an agent always sends the same tools."""
        if (last := self._last) is None or last[0] != key:
            if problem := self._lack_of_ram_for(options):
                raise InputError(problem)
            self._last = last = None
            self._last = last = key, compile_it()
            self._budget.kept_grammar = held_by(last[1], options)
        return last[1].copy()

    def _lack_of_ram_for(self, options: GenerationOptions) -> str | None:
        needed, most = compiling_bytes(options), self._budget.most_for_a_grammar
        if needed <= most:
            return None
        return (
            f"this schema, grammar or list of tools may take {format_size(needed)} of RAM, and the plan "
            f"leaves {format_size(most)} for one. Raise --ram, or lower -c or --expert-cache"
        )

    @property
    def _is_impossible(self) -> bool:
        return bool(self.lack_of_ram or not self._tokenizer.stop_tokens)

    def _compiler(self) -> "GrammarCompiler":
        if problem := self.lack_of_ram:
            raise InputError(problem)
        from pipe.text.grammar.matcher import GrammarCompiler

        with self._lock:
            self._indexed = self._indexed or GrammarCompiler(self._tokenizer, self._budget.measure)
            return self._indexed


def held_by(matcher: "Matcher | None", options: GenerationOptions) -> tuple[int, int] | None:
    """Returns which compiled grammar a matcher holds on to, and its bytes."""
    return (matcher.grammar, compiling_bytes(options) // 2) if matcher else None
