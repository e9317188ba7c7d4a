"""The processor turns prompts and conversations into requests for the engine."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial

from launch.frontend.budget import RequestBudget
from launch.frontend.grammars import CannotContinue, Grammars, held_by
from launch.frontend.infill import InfillInput, infill_prompt
from launch.frontend.options import GenerationOptions, PreparedRequest
from launch.frontend.planning import ModelName, plan_model
from pipe.protocol.request import Constraint, PromptTooLong, Request
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from pipe.text.chat.loading import load_chat_template
from pipe.text.chat.template import ChatTemplate, Messages, Prompt
from pipe.text.grammar.reasoning_budget import ReasoningBudget
from pipe.text.parsing.answer_patterns import tags_in, text_of
from pipe.text.parsing.answers import AnswerParser
from pipe.text.parsing.tools import Tool
from pipe.text.tokenizer.detokenizer import TextStream, checked_stops
from pipe.text.tokenizer.special import SpecialTokens
from pipe.text.tokenizer.tokenizer import TooManyTokens, load_tokenizer


class Processor:
    """A processor holds a model's plan, tokenizer, chat template and grammars, but no weights.

    So it can refuse all bad input before anything is loaded. Threads may share one.
    """

    def __init__(
        self, model: ModelName, settings: Settings, chat_template: str | None = None, jinja: str | None = None
    ) -> None:
        """Plans the model. `chat_template` names a built-in template; `jinja` is the text of one."""
        self.checkpoint, self.plan = plan_model(model, settings)
        self.plan.require_fit()
        self.tokenizer = load_tokenizer(self.checkpoint)
        self.sampling = SamplingParams.from_metadata(self.checkpoint.metadata)
        self.budget = RequestBudget(self.plan)
        self.grammars = Grammars(self.tokenizer, self.budget)
        self._template: ChatTemplate | None = None
        self._load_template = partial(
            load_chat_template, self.checkpoint, self.tokenizer, most_bytes=self.budget.bytes
        )
        if chat_template is not None or jinja is not None:
            self._template = self._load_template(chat_template, jinja=jinja)

    @property
    def template(self) -> ChatTemplate:
        """Returns the chat template. It loads late, since only a chat should hear that the file has none."""
        if self._template is None:
            self._template = self._load_template()
        return self._template

    def completion(self, prompt: str | Sequence[int | str], options: GenerationOptions) -> PreparedRequest:
        """Prepares the continuation of a prompt of ids, text or both. Only leading text brings a BOS."""
        tokens: list[int] = []
        parts = [prompt] if isinstance(prompt, str) else prompt
        for index, part in enumerate(parts):
            if isinstance(part, str):
                encode = partial(self.tokenizer.encode, part, add_bos=not index, parse_special=True)
                tokens += self._encode(encode, before=len(tokens), is_last=index + 1 == len(parts))
            else:
                tokens.append(part)
        stops, matcher = checked_stops(options.stop), self.grammars.plain(options)
        prepared = self._prepare(tokens, options, matcher, stops, self.grammars.markers if matcher else ())
        return replace(prepared, grammar=held_by(matcher, options))

    def infill_prompt(self, given: InfillInput) -> list[int]:
        def encode(text: str, before: int) -> list[int]:
            return self._encode(
                partial(self.tokenizer.encode, text, continues=True), before=before, is_last=False
            )

        return infill_prompt(self.tokenizer, given, encode)

    def chat(self, messages: Messages, options: GenerationOptions) -> PreparedRequest:
        """Prepares the answer to a conversation, which is parsed into reasoning, content and tool calls."""
        template = self.template
        prompt = self.prompt(messages, options)
        tokens = self._encode(partial(template.encode, prompt))
        stops = checked_stops(
            [*checked_stops(options.stop), *(() if options.ignore_eos else template.stop_strings)]
        )
        try:
            return self._prepare_chat(tokens, stops, prompt, options)
        except CannotContinue:
            if not prompt.continued or messages[-1].get("prefix"):
                raise
        # Agents ask for JSON or for a call after an answer that is complete.
        return self.chat(messages, replace(options, prefill_assistant=False))

    def prompt(self, messages: Messages, options: GenerationOptions) -> Prompt:
        """Returns the text that `chat` would have the model read."""
        return self.template.prompt(
            messages,
            options.tools,
            options.template_variables,
            thinking=options.thinking if options.reasoning_budget else False,
            effort=options.reasoning_effort,
            continue_last=options.prefill_assistant,
            add_generation_prompt=options.add_generation_prompt,
        )

    def check(self, options: GenerationOptions) -> None:
        """Refuses bad options before there is a prompt, as for a server's defaults."""
        self.completion([0], options)

    def close(self) -> None:
        if self._template is not None:
            self._template.close()

    def _prepare(
        self,
        prompt: list[int],
        options: GenerationOptions,
        constraint: Constraint | None,
        stops: list[str],
        shown: Collection[int],
        *,
        opens: bool = False,
    ) -> PreparedRequest:
        """Builds and checks the request. `opens` says that the answer begins a turn of a chat."""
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
        new_stream = partial(TextStream, self.tokenizer, stops, strip_space_prefix=opens, shown=shown)
        return PreparedRequest(request, new_stream, self.tokenizer.size, constraint)

    def _prepare_chat(
        self, tokens: list[int], stops: list[str], prompt: Prompt, options: GenerationOptions
    ) -> PreparedRequest:
        reasoning, form = self.template.reasoning, self.template.tool_format if options.tools else None
        matcher = self.grammars.chat(options, reasoning, self.template.tool_format, prompt.answer)
        begun = prompt.answer if options.gbnf is None else ""  # such a grammar leaves no room for reasoning
        markers = text_of(reasoning, form)
        shown = {part for part in self._control.split(markers) if isinstance(part, int)}
        shown.update(self.grammars.markers if matcher else ())
        # A stop string that names a special token or a tag must be looked for before the parser drops those.
        tags = tags_in(markers)
        early = [stop for stop in stops if tags_in(stop) & tags or list(self._control.split(stop)) != [stop]]
        new_parser = partial(
            AnswerParser,
            reasoning,
            form,
            [Tool.from_openai(tool) for tool in options.tools],
            begun=begun,
            stop=[stop for stop in stops if stop not in early],
            one_call=not options.parallel_calls,
            is_json=options.schema is not None,
            splits_reasoning=options.reasoning_format != "none",
        )
        constraint: Constraint | None = matcher
        if reasoning and options.reasoning_budget >= 0 and options.gbnf is None:
            limits = options.reasoning_budget, options.reasoning_budget_message
            constraint = ReasoningBudget(self.tokenizer, reasoning, form, matcher, begun, *limits)
        prepared = self._prepare(tokens, options, constraint, early, shown, opens=not prompt.continued)
        return replace(prepared, new_parser=new_parser, grammar=held_by(matcher, options))

    def _encode(
        self, encode: Callable[..., list[int]], *, before: int = 0, is_last: bool = True
    ) -> list[int]:
        """Tokenizes a part of a prompt, after `before` tokens. It gives up once the context is surely full.

        That only bounds the work: `Request.check` judges the length of a whole prompt.
        """
        context = self.plan.context
        try:
            tokens = encode(at_most=context)
            if is_last or before + len(tokens) < context:
                return tokens
            counted = len(tokens)
        except TooManyTokens as error:
            counted = error.counted
        raise PromptTooLong(before + counted, context, exact=False)

    @cached_property
    def _control(self) -> SpecialTokens:
        return SpecialTokens(self.tokenizer.control)
