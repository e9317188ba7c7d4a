"""This prints answers on standard output, and holds the chat in a terminal."""

import importlib
import logging
import sys
from contextlib import suppress

from launch.frontend.generation import BlockingGeneration, Generation
from launch.frontend.options import GenerationOptions, PreparedRequest
from launch.frontend.processor import Processor
from launch.frontend.startup import run_plan
from launch.output.logs import STAMPED
from launch.output.terminal import printable
from pipe.errors import InputError
from pipe.progress import progress
from pipe.text.tokenizer.tokenizer import TooManyTokens

Message = dict[str, str]

_DIM = "\x1b[2m{}\x1b[22m"

log = logging.getLogger("pipe")


def show_prefill(generation: BlockingGeneration) -> None:
    """Shows the progress through a long prompt, and returns at its end."""
    with progress("reading the prompt", len(generation.prompt)) as advance:
        shown = 0
        for processed in generation.prefilled_tokens():
            log.debug("prompt %d of %d", processed, len(generation.prompt), extra=STAMPED)
            advance(processed - shown)
            shown = processed


def show(generation: BlockingGeneration) -> None:
    """Prints an answer as it comes. Reasoning goes to standard error, so that only the answer is piped on."""
    thinking = False
    try:
        show_prefill(generation)
        for kind, text in generation:
            if thinking and kind != "reasoning":
                print("\n", file=sys.stderr, flush=True)
            thinking = kind == "reasoning"
            stream = sys.stderr if thinking else sys.stdout
            if stream.isatty():
                text = (_DIM if thinking else "{}").format(printable(text, keep="\n\t"))
            print(text, end="", file=stream, flush=True)
    finally:
        generation.cancel()
        print(file=sys.stderr if thinking else sys.stdout, flush=True)


def report_speed(generation: Generation, context: int) -> None:
    if generation.finish_reason == "length" and generation.fills(context):
        log.warning("the answer stopped because the context of %d tokens is full; -c raises it", context)
    parts = [
        f"{label}: {count} token(s)" + (f", {speed:.1f} tokens/s" if speed else "")
        for label, count, speed in (
            ("prompt", len(generation.prompt) - generation.cached_tokens, generation.prompt_per_second),
            ("answer", len(generation.tokens), generation.predicted_per_second),
        )
    ]
    if (counts := generation.draft_counts)["draft_n"]:
        parts.append("{draft_n_accepted} of {draft_n} draft(s) accepted".format(**counts))
    log.info("%s", "; ".join(parts))


def chat(model: Processor, system: list[Message], options: GenerationOptions) -> None:
    model.chat([*system, {"role": "user", "content": "Hi"}], options)  # finds faults before the load
    with suppress(ImportError):
        importlib.import_module("readline")  # gives input() editing, history, and lines of any length
    turns: list[Message] = []
    with run_plan(model.plan, model.checkpoint) as coordinator:
        log.info("Ctrl-C stops an answer. /clear forgets the conversation. /exit or Ctrl-D leaves.")
        while (line := _ask()) != "/exit":
            if line == "/clear":
                turns = []
            elif line:
                try:
                    turns, prepared = _fit(
                        model, system, [*turns, {"role": "user", "content": line}], options
                    )
                except InputError as error:
                    log.error("%s", error)
                    continue
                generation = BlockingGeneration(coordinator, prepared)
                with suppress(KeyboardInterrupt):
                    show(generation)
                turns.append({"role": "assistant", "content": generation.text})
                report_speed(generation, model.plan.context)


def _ask() -> str:
    try:
        return input("> ").strip()
    except EOFError:
        print()
        return "/exit"
    except UnicodeDecodeError as error:
        log.error("that line is not %s text", error.encoding)
        return ""


def _fit(
    model: Processor, system: list[Message], turns: list[Message], options: GenerationOptions
) -> tuple[list[Message], PreparedRequest]:
    """Leaves out the oldest exchanges until there is room for an answer, and prepares the rest."""
    room = model.plan.context // 4 + 1
    if options.max_tokens and options.max_tokens > 0:
        room = min(room, options.max_tokens)
    first, context, template = 0, model.plan.context, model.template
    while first + 1 < len(turns):
        prompt = model.prompt(system + turns[first:], options)
        with suppress(TooManyTokens):
            if len(template.encode(prompt, at_most=context)) + room <= context:
                break
        first += 2
    prepared = model.chat(system + turns[first:], options)
    if first:
        log.warning("the context is full, so the oldest %d exchange(s) are forgotten", first // 2)
    return turns[first:], prepared
