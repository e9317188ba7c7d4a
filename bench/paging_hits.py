"""This measures a small expert cache's hit rate on a real model, and the speed of one that holds all."""

import argparse
from statistics import median

from bench.support.report import median_and_range, note, print_table
from launch.benchmark.throughput import decode_speed, prefill_speed
from launch.frontend.startup import run_plan
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from pipe.planning.planner import make_plan
from pipe.protocol.request import Request
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from pipe.text.chat.loading import load_chat_template
from pipe.text.tokenizer.tokenizer import load_tokenizer
from pipe.worker.loading import page_map

PROMPTS = (
    "Tell a long story about a lighthouse keeper who finds a map.",
    "Write a Python class for a least-recently-used cache, with tests.",
    "Explain in detail why the Roman Republic fell.",
    "Write a C function that parses a line of CSV with quoted fields.",
)
NEW_TOKENS = 200


def hit_rates(checkpoint: Checkpoint, share: float) -> list[float]:
    """Returns the hit rate during decode for each prompt in turn, starting from a cold cache."""
    stacks = [stack for layer in page_map(load_model(checkpoint)).layers.values() for stack in layer.stacks]
    size = int(share * sum(stack.nbytes for stack in stacks))
    template = load_chat_template(checkpoint, load_tokenizer(checkpoint))
    rates = []
    with run_plan(
        make_plan(checkpoint, Settings(expert_cache=size, prefetch="off", context=1024))
    ) as pipeline:
        assert pipeline.experts
        for seed, text in enumerate(PROMPTS):
            prompt = template.encode([{"role": "user", "content": text}])
            tokens = pipeline.generate(
                Request(
                    prompt=prompt, max_tokens=NEW_TOKENS, sampling=SamplingParams(seed=seed), speculate=False
                )
            )
            next(tokens)
            before = pipeline.experts.stats()
            list(tokens)
            after = pipeline.experts.stats()
            hits, misses = after.hits - before.hits, after.misses - before.misses
            rates.append(100 * hits / (hits + misses))
    template.close()
    return rates


def warm_speeds(checkpoint: Checkpoint, rounds: int) -> list[list[float]]:
    plans = [make_plan(checkpoint, Settings(experts=home, context=1024)) for home in ("stage", "ssd")]
    with run_plan(plans[0]) as resident, run_plan(plans[1]) as cached:
        prefill_speed(cached, 1000)
        turns = [[decode_speed(each, 64, seed=turn) for each in (resident, cached)] for turn in range(rounds)]
    return [list(speeds) for speeds in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--share", type=float, default=0.2, help="the cache's size, over that of all experts")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    checkpoint = open_model(args.model)
    note("hit rates")
    rates = hit_rates(checkpoint, args.share)
    note("speed")
    resident, cached = warm_speeds(checkpoint, args.rounds)
    rows = [
        [
            f"hits with {args.share:.0%} of the experts",
            f"{sum(rates) / len(rates):.1f}% ({min(rates):.1f}-{max(rates):.1f})",
        ],
        ["resident decode, tokens/s", median_and_range(resident)],
        ["with a warm cache of all experts", median_and_range(cached)],
        ["ratio", f"{median(cached) / median(resident):.2f}x"],
    ]
    print_table(["", "measured"], rows)


if __name__ == "__main__":
    main()
