"""This prints answers on standard output, and their progress and speed on standard error."""

import logging
import sys

from launch.frontend.generation import BlockingGeneration, Generation
from launch.output.logs import STAMPED
from launch.output.terminal import printable
from pipe.progress import progress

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
