"""This measures the time to a second turn's first token, with and without prefix caching."""

import argparse
import random
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.support.report import median_and_range, note, print_table
from launch.cli.input import read_prompt
from launch.frontend.startup import run_plan
from pipe.engine.coordinator import Coordinator
from pipe.formats.locate import open_model
from pipe.planning.planner import make_plan
from pipe.protocol.request import Prefill, Request, Token
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from pipe.text.tokenizer.tokenizer import load_tokenizer

ANSWER_TOKENS, QUESTION_TOKENS = 32, 24
DROPPED_TOKENS = 4  # as when a template leaves an empty reasoning block out of past turns


class Turn(NamedTuple):
    """A turn is one timed request of a conversation."""

    milliseconds: float  # to the first token
    computed: int  # of the prompt's tokens
    tokens: list[Token]

    @property
    def answer(self) -> list[object]:
        return [(token.id, token.top_logprobs) for token in self.tokens]


def take_turn(coordinator: Coordinator, prompt: list[int], reuse: bool = True) -> Turn:
    greedy = SamplingParams(temperature=0)
    request = Request(
        prompt=prompt, max_tokens=ANSWER_TOKENS, sampling=greedy, logprobs=2, cache_prompt=reuse
    )
    prefills: list[Prefill] = []
    started = time.perf_counter()
    tokens = list(coordinator.generate(request, prefills.append))
    return Turn(1000 * (tokens[0].time - started), len(prompt) - prefills[0].cached_tokens, tokens)


def draw_ids(text: list[int] | None, vocab_size: int, count: int, seed: str) -> list[int]:
    """Returns a prompt. It starts with a random token, so that it shares no prefix with an earlier one."""
    generator = random.Random(seed)
    ids = generator.choices(range(vocab_size), k=count)
    if text:
        start = generator.randrange(len(text))
        ids[1:] = islice(cycle(text), start, start + count - 1)
    return ids


def second_turns(coordinator: Coordinator, ids: list[int], dropped: int) -> tuple[Turn, Turn]:
    """Runs a first turn, and returns the second with prefix caching and without."""
    length = len(ids) - QUESTION_TOKENS
    answer = [token.id for token in take_turn(coordinator, ids[:length]).tokens]
    prompt = ids[: length - dropped] + answer + ids[length:]
    return take_turn(coordinator, prompt), take_turn(coordinator, prompt, reuse=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--tokens", type=int, default=2000, help="in the first turn's prompt")
    parser.add_argument("--text", type=Path, help="take prompts from this file; default: random token ids")
    parser.add_argument("--chunk", type=int, help="tokens per micro-batch")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    settings = Settings(devices=args.devices, context=args.tokens + 256, parallel=1, micro_batch=args.chunk)
    checkpoint = open_model(args.model)
    text = load_tokenizer(checkpoint).encode(read_prompt(str(args.text))) if args.text else None
    rows = []
    with run_plan(make_plan(checkpoint, settings)) as coordinator:
        for name, dropped in (("follows the answer", 0), ("renders the prompt's end anew", DROPPED_TOKENS)):
            pairs = []
            for turn in range(args.rounds):
                note(f"{name}: round {turn + 1} of {args.rounds}")
                count = args.tokens + QUESTION_TOKENS
                ids = draw_ids(text, coordinator.plan.vocab_size, count, f"{name} {turn}")
                pairs.append(second_turns(coordinator, ids, dropped))
            reused, fresh = ([pair[side].milliseconds for pair in pairs] for side in (0, 1))
            times = [
                median_and_range(reused),
                median_and_range(fresh),
                f"{median(fresh) / median(reused):.1f}x",
            ]
            alike = sum(one.answer == other.answer for one, other in pairs)
            rows.append([name, str(pairs[0][0].computed), *times, f"{alike} of {len(pairs)}"])
    columns = ["second turn", "tokens computed", "ms with reuse", "ms without", "gain"]
    print_table([*columns, "with the same log-probabilities"], rows)


if __name__ == "__main__":
    main()
