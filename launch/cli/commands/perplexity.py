"""`pipe perplexity` measures how well a model predicts a text, and how far it strays from another model."""

import json
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import BinaryIO

from launch.benchmark.perplexity import Scores, chunks_of, score, scored_tokens
from launch.cli.flags.settings import settings_from
from launch.cli.input import is_terminal, read_prompt
from launch.frontend.planning import ModelName, open_or_default, plan_model
from launch.frontend.startup import run_plan
from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.io.files import cache_folder, create_folder
from pipe.planning.plan import Plan
from pipe.progress import progress
from pipe.protocol.request import PromptToken
from pipe.settings import Settings
from pipe.text.tokenizer.tokenizer import load_tokenizer
from pipe.units import format_size

FORMAT_VERSION = 1
DEFAULT_LENGTH, LEAST_LENGTH = 512, 4
_TEXT = """\
{tokens} tokens scored, in {chunks} chunk(s) of {context}
perplexity: {perplexity:.4f} +/- {perplexity_error:.4f}"""
_COMPARISON = """
the reference's: {reference_perplexity:.4f}
KL divergence: {kl_divergence:.6f} +/- {kl_divergence_error:.6f}; 99th percentile: {kl_divergence_p99:.6f}
same top token: {same_top_token:.2%}"""
_TOKENS = "tokenizer.ggml.tokens"


def execute(arguments: Namespace) -> None:
    asked, compares = settings_from(arguments), arguments.reference is not None
    length = DEFAULT_LENGTH if asked.context is None else asked.context
    if length < LEAST_LENGTH:
        raise InputError(
            f"-c is the length of a chunk here, and must be at least {LEAST_LENGTH}, not {length}"
        )
    if arguments.chunks < 1 and arguments.chunks != -1:
        raise InputError(f"--chunks must be at least 1, or -1 for all, not {arguments.chunks}")
    if asked.asks_for_drafts:
        raise InputError("pipe perplexity generates nothing, so it takes no drafts")
    is_typed = arguments.file is None and is_terminal()
    if is_typed or not (text := read_prompt(arguments.file)):
        raise InputError("there is no text: give -f FILE")
    settings = replace(
        asked,
        context=length + 1,  # a prompt must leave room for a token
        parallel=1,
        speculation="off",
        cache_prompt=False,
        cache_dir=None,
        distribution_rows=scored_tokens(length) * compares,
    )
    checkpoint, plan = _planned(arguments.model, settings)
    chunks = _chunks(checkpoint, text, length)[: None if arguments.chunks == -1 else arguments.chunks]
    own, reference = Scores(), Scores()
    with ExitStack() as held:
        kept = None
        if compares:
            _require_same_vocabulary(checkpoint, open_or_default(arguments.reference))
            others = _planned(
                arguments.reference, replace(settings, plan=None, profile=None, save_profile=None)
            )
            kept = held.enter_context(_scratch(len(chunks) * scored_tokens(length) * 2 * plan.vocab_size))
            for token in _scored(*others, chunks, "scoring the reference"):
                reference.add(token)
                kept.write(token.distribution)
            kept.seek(0)
        for token in _scored(checkpoint, plan, chunks, "scoring"):
            own.add(token, kept.read(len(token.distribution)) if kept else b"")

    figures = dict(zip(("perplexity", "perplexity_error"), own.perplexity(), strict=True))
    figures |= {"reference_perplexity": reference.perplexity()[0], **own.divergence()} if compares else {}
    sizes = {"context": length, "chunks": len(chunks), "tokens": len(own.logprobs)}
    report = figures | sizes
    words = (_TEXT + _COMPARISON * compares).format(**report)
    print(json.dumps({"version": FORMAT_VERSION} | report) if arguments.json else words)


def _planned(model: ModelName, settings: Settings) -> tuple[Checkpoint, Plan]:
    checkpoint, plan = plan_model(model, settings)
    plan.require_fit()
    return checkpoint, replace(plan, context_note="")  # a longer context would be another measure


def _chunks(checkpoint: Checkpoint, text: str, length: int) -> list[list[int]]:
    tokenizer = load_tokenizer(checkpoint)
    tokens = tokenizer.encode(text, add_bos=True)
    if len(tokens) < length:
        raise InputError(f"the text has {len(tokens)} tokens, and a chunk takes {length}; lower -c")
    return chunks_of(tokens, length, tokenizer.bos if tokenizer.adds_bos else None)


def _require_same_vocabulary(checkpoint: Checkpoint, reference: Checkpoint) -> None:
    sizes = [each.tensors["token_embd.weight"].shape[0] for each in (checkpoint, reference)]
    if sizes[0] != sizes[1] or list(checkpoint.metadata[_TOKENS]) != list(reference.metadata[_TOKENS]):
        raise InputError(f"--reference: {reference.path} has another vocabulary than the model")


def _scratch(size: int) -> BinaryIO:
    """Returns a file without a name. It is not in /tmp, which may be RAM."""
    create_folder(folder := cache_folder())
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"--reference: its predictions take {format_size(size)} in {folder}, which has "
            f"{format_size(free)} free; give --chunks, or set PIPE_CACHE to a folder on another disk"
        )
    return tempfile.TemporaryFile(dir=folder)


def _scored(checkpoint: Checkpoint, plan: Plan, chunks: list[list[int]], label: str) -> Iterator[PromptToken]:
    with run_plan(plan, checkpoint) as coordinator, progress(label, len(chunks)) as advance:
        for chunk in chunks:
            yield from score(coordinator, chunk, distributions=bool(plan.settings.distribution_rows))
            advance(1)
