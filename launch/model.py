"""A model that is planned but not loaded. All bad input can be refused with it, before anything starts."""

import math
import os
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from launch.planning import ModelName, plan_model
from launch.tasks import Options, Structure, Task
from pipe.engine.requests import PromptTooLong, Request, Sampling
from pipe.errors import InputError
from pipe.planning.processes import grammar_bytes
from pipe.planning.settings import Settings
from pipe.planning.sizes import format_size
from pipe.text.answers import AnswerParser
from pipe.text.chat import ChatTemplate, Messages, Prompt, load_chat_template
from pipe.text.grammars import Calls, answer_grammar
from pipe.text.special import SpecialTokens
from pipe.text.stream import TextStream
from pipe.text.tokenizer import TooManyTokens, load_tokenizer
from pipe.text.tools import Tool

if TYPE_CHECKING:
    from pipe.text.matcher import GrammarCompiler, Matcher


class PlannedModel:
    """Threads may share one."""

    def __init__(
        self, model: ModelName, settings: Settings, chat_template: str | None = None, jinja: str | None = None
    ) -> None:
        """`chat_template` names a built-in template; `jinja` is the text of one."""
        self.checkpoint, self.plan = plan_model(model, settings)
        self.plan.require_fit()
        self.tokenizer = load_tokenizer(self.checkpoint)
        self.sampling = Sampling.from_metadata(self.checkpoint.metadata)
        self._lock = threading.Lock()
        self._compiler: GrammarCompiler | None = None
        self._template: ChatTemplate | None = None
        if chat_template is not None or jinja is not None:
            self._template = load_chat_template(self.checkpoint, self.tokenizer, chat_template, jinja=jinja)

    @property
    def template(self) -> ChatTemplate:
        """Loaded late, since only a chat should hear that the file has none."""
        if self._template is None:
            self._template = load_chat_template(self.checkpoint, self.tokenizer)
        return self._template

    @property
    def lack_of_room_for_grammars(self) -> str | None:
        needed = grammar_bytes(self.tokenizer.size)
        spare = self.plan.home.ram_bytes - self.plan.bytes_on("cpu")
        if needed <= spare:
            return None
        return (
            f"enforcing JSON, a grammar or a tool call takes {format_size(needed)} of RAM, and the plan "
            f"leaves {format_size(spare)} of its budget. Raise --ram, or lower -c or --expert-cache"
        )

    def completion(self, prompt: str | Sequence[int | str], options: Options) -> Task:
        """A list may mix ids and text. Only text at the start brings a BOS."""
        tokens: list[int] = []
        parts = [prompt] if isinstance(prompt, str) else prompt
        for index, part in enumerate(parts):
            if isinstance(part, str):
                encode = partial(self.tokenizer.encode, part, add_bos=not index, parse_special=True)
                tokens += self._encode_bounded(encode, len(tokens))
                if len(tokens) >= self.plan.context and index + 1 < len(parts):
                    raise PromptTooLong(len(tokens), self.plan.context, exact=False)
            else:
                tokens.append(part)
        task = self._task(tokens, options, partial(TextStream, self.tokenizer, _stops(options)))
        return replace(task, matcher=self._matcher(options))

    def chat(self, messages: Messages, options: Options, structure: Structure | None = None) -> Task:
        """Without a `structure`, the answer is left as the model wrote it."""
        template = self.template
        prompt = self.prompt(messages, options, structure)
        tokens = self._encode_bounded(partial(template.encode, prompt))
        stops = [*_stops(options), *(() if options.ignore_eos else template.stop_strings)]
        shown = self._markers(structure) if structure else ()
        new_stream = partial(
            TextStream, self.tokenizer, stops, strip_space_prefix=not prompt.continued, shown=shown
        )
        task = self._task(tokens, options, new_stream)
        if structure is None:
            return replace(task, matcher=self._matcher(options))
        if options.reasoning_format == "none":
            structure = replace(structure, reasoning=False)
        return self._structured(task, prompt, options, structure)

    def prompt(self, messages: Messages, options: Options, structure: Structure | None = None) -> Prompt:
        """What `chat` would have the model read."""
        return self.template.prompt(
            messages,
            structure.tools if structure else (),
            options.template_variables,
            thinking=options.thinking if options.reasoning_budget else False,
            effort=options.reasoning_effort,
            continue_last=options.prefill_assistant,
            add_generation_prompt=options.add_generation_prompt,
        )

    def check(self, options: Options) -> None:
        """For options that come before any prompt does."""
        self.completion([0], options)

    def close(self) -> None:
        if self._template is not None:
            self._template.close()

    def _task(self, prompt: list[int], options: Options, new_stream: Callable[[], TextStream]) -> Task:
        if len(prompt) >= self.plan.context:
            raise PromptTooLong(len(prompt), self.plan.context)
        request = Request(
            prompt=prompt,
            max_tokens=None if options.max_tokens == -1 else options.max_tokens,
            sampling=replace(self.sampling, **options.sampling),
            stop_tokens=self.tokenizer.stop_tokens,
            ignore_eos=options.ignore_eos,
            logprobs=options.top_logprobs if options.logprobs else None,
            prompt_logprobs=options.top_logprobs if options.prompt_logprobs else None,
            logit_bias={**dict.fromkeys(self.tokenizer.suppressed, -math.inf), **options.logit_bias},
            cache_prompt=options.cache_prompt,
            cache_scope=options.cache_scope,
        )
        request.check(self.plan.context, self.plan.vocab_size)
        new_stream()  # refuses bad stop strings
        return Task(request, new_stream, self.tokenizer.size)

    def _structured(self, task: Task, prompt: Prompt, options: Options, structure: Structure) -> Task:
        reasoning, form = self.template.reasoning, self.template.tool_format
        thinking = bool(reasoning and prompt.shielded.rstrip().endswith(reasoning.opening))
        thought = bool(reasoning and prompt.shielded.rstrip().endswith(reasoning.closing))
        tools = [Tool.from_openai(tool) for tool in structure.tools]
        allowed = [tool for tool in tools if structure.allowed is None or tool.name in structure.allowed]
        enforced = structure.required or allowed != tools or any(tool.strict for tool in tools)
        if options.gbnf is not None:
            if tools:
                raise InputError("grammar and tools cannot go together")
            matcher, thinking, thought = self._matcher(options), False, False
        elif enforced or options.schema is not None:
            calls = Calls(form, allowed, structure.required, structure.parallel) if allowed else None
            grammar = answer_grammar(
                self._control, options.schema, calls, reasoning, thinking=thinking, thought=thought
            )
            matcher = self._compile(grammar)
        else:
            matcher = None
        reasoning = reasoning if structure.reasoning else None
        if not reasoning and not tools:
            return replace(task, matcher=matcher)
        new_parser = partial(
            AnswerParser,
            reasoning,
            form if tools else None,
            tools,
            thinking=thinking,
            thought=thought,
            one_call=not structure.parallel,
            enforced=matcher is not None,
        )
        return replace(task, matcher=matcher, new_parser=new_parser)

    def _markers(self, structure: Structure) -> Collection[int]:
        """The control tokens that the parser has to see."""
        reasoning, form = self.template.reasoning, self.template.tool_format
        texts = [reasoning.opening, reasoning.closing, *reasoning.framing] if reasoning else []
        if structure.tools:
            texts += [*form.openings, *form.calls, form.closing, form.argument or "", form.quote or ""]
        return {part for part in self._control.split("\n".join(texts)) if isinstance(part, int)}

    def _matcher(self, options: Options) -> "Matcher | None":
        if options.gbnf is not None:
            self._require_room_for_grammars()
            from pipe.text.matcher import lark_from_gbnf

            return self._compile(lark_from_gbnf(options.gbnf))
        return (
            None if options.schema is None else self._compile(answer_grammar(self._control, options.schema))
        )

    def _compile(self, grammar: str) -> "Matcher":
        self._require_room_for_grammars()
        from pipe.text.matcher import GrammarCompiler

        with self._lock:
            self._compiler = self._compiler or GrammarCompiler(self.tokenizer)
        return self._compiler.compile(grammar)

    def _require_room_for_grammars(self) -> None:
        """Before llguidance is imported, which is part of the cost."""
        if problem := self.lack_of_room_for_grammars:
            raise InputError(problem)

    def _encode_bounded(self, encode: Callable[..., list[int]], before: int = 0) -> list[int]:
        """`before` tokens of the prompt come earlier."""
        context = self.plan.context
        try:
            return encode(at_most=context)
        except TooManyTokens as error:
            raise PromptTooLong(before + error.counted, context, exact=False) from None

    @cached_property
    def _control(self) -> SpecialTokens:
        return SpecialTokens(self.tokenizer.control)


def optional_path(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _stops(options: Options) -> Sequence[str]:
    stops = [options.stop] if isinstance(options.stop, str) else list(options.stop)
    if not all(isinstance(stop, str) for stop in stops):
        raise InputError("stop must be a string or a list of strings")
    return stops
