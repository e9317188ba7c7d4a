"""`pipe run` answers one prompt, or chats."""

import json
import time
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from typing import Any

from launch.cli.console import report_speed, show, show_prefill
from launch.cli.flags.settings import settings_from
from launch.cli.generation import model_from, options_from
from launch.cli.input import is_terminal, joined_text, warn_of_late_text
from launch.frontend.generation import BlockingGeneration, Generation
from launch.frontend.startup import run_plan
from pipe.engine.coordinator import Coordinator
from pipe.errors import InputError


def execute(arguments: Namespace) -> None:
    settings, options = settings_from(arguments), replace(options_from(arguments), logprobs=arguments.json)
    if arguments.raw and (arguments.chat_template, arguments.chat_template_file) != (None, None):
        raise InputError("--raw uses no chat template, so --chat-template cannot go with it")
    prompt = _prompt(arguments)
    system = [{"role": "system", "content": arguments.system_prompt}] if arguments.system_prompt else []
    with closing(model_from(arguments, settings)) as model:
        if prompt is None:
            from launch.cli.chat import chat  # its line editor is slow to import

            chat(model, system, options)
            return
        if arguments.raw:
            prepared = model.completion(prompt, options)
        else:
            prepared = model.chat([*system, {"role": "user", "content": prompt}], options)
        started = time.perf_counter()
        with run_plan(model.plan, model.checkpoint) as coordinator:
            load_seconds = time.perf_counter() - started
            generation = BlockingGeneration(coordinator, prepared)
            if arguments.json:
                show_prefill(generation)
                print(
                    json.dumps(_report(generation.wait(), load_seconds) | _experts(coordinator)),
                    flush=True,
                )
            else:
                show(generation)
            report_speed(generation, model.plan.context)
    warn_of_late_text()


def _prompt(arguments: Namespace) -> str | None:
    """Returns the prompt, or None for a chat in the terminal."""
    if arguments.prompt is None and arguments.file is None and is_terminal():
        if arguments.raw or arguments.json:
            raise InputError("--raw and --json need a prompt: give -p TEXT or -f FILE")
        return None
    prompt = joined_text(arguments.prompt, arguments.file)
    if not prompt and not arguments.raw:  # a raw one may still be a BOS
        raise InputError("the prompt is empty: give -p TEXT or -f FILE, or chat from a terminal")
    return prompt


def _report(generation: Generation, load_seconds: float) -> dict[str, Any]:
    return {
        "text": generation.text,
        "reasoning": generation.reasoning,
        "prompt_tokens": generation.prompt,
        "tokens": [token.id for token in generation.tokens],
        "logprobs": [token.logprob for token in generation.tokens],
        "finish_reason": generation.finish_reason,
        "timings": {
            "load_s": load_seconds,
            "prompt_per_second": generation.prompt_per_second,
            "predicted_per_second": generation.predicted_per_second,
            **generation.draft_counts,
        },
    }


def _experts(coordinator: Coordinator) -> dict[str, Any]:
    return {"experts": coordinator.experts.stats_of_run()._asdict()} if coordinator.experts else {}
