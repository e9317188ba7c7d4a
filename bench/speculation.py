"""This times one stream with and without speculative decoding, taking turns: on edits, and on free prose."""

import argparse
from dataclasses import replace
from statistics import median

from bench.support.report import median_and_range, note, print_table
from launch.frontend.generation import BlockingGeneration, Generation
from launch.frontend.options import GenerationOptions, PreparedRequest
from launch.frontend.processor import Processor
from launch.frontend.startup import run_plan
from pipe.engine.coordinator import Coordinator
from pipe.settings import Settings

_LETTER = (
    "Dear Ms Okafor, thank you for your letter of last week about the community garden on Mill Lane. The "
    "committee met on Tuesday and agreed to build six new beds along the south wall, where the old shed "
    "used to stand. Work will begin in March, as soon as the ground is dry enough. We would be grateful "
    "if you could ask your neighbours not to park by the gate while the timber is being delivered. The "
    "committee meets again on the first Tuesday of April, and you are most welcome to attend."
)
_NOTICE = (
    "The libary will be closed for repairs from Monday until the end of the month. Books that are due "
    "during this time can be returned at the town hall, and no fines will be charged. The reading group "
    "will meet in the school insted, at the usual hour. We are sorry for any trouble this may cause, and "
    "we look forward to welcoming you back to a warmer and brighter bilding in the autumn."
)
_CODE = '''def summarize(items):
    """Return the count, the total and the mean of the prices."""
    count = 0
    total = 0.0
    for item in items:
        if item.price is None:
            continue
        count += 1
        total += item.price
    mean = total / count if count else 0.0
    return {"count": count, "total": total, "mean": mean}'''

PROMPTS = {
    "edit this text": [
        f"Change Tuesday to Thursday in this letter, and write out the whole letter.\n\n{_LETTER}",
        f"Correct the spelling in this notice. Reply with the corrected text only.\n\n{_NOTICE}",
        f"Rename the variable total to amount. Reply with the code only.\n\n```python\n{_CODE}\n```",
    ],
    "free prose": [
        "Write a short story about a lighthouse keeper who finds a message in a bottle.",
        "Explain to a child why the sky is blue and why sunsets are red.",
        "Describe a walk through a market in a small town on a winter morning.",
    ],
}


def answer(coordinator: Coordinator, prepared: PreparedRequest, speculate: bool) -> Generation:
    prepared = replace(prepared, request=replace(prepared.request, speculate=speculate))
    return BlockingGeneration(coordinator, prepared).wait()


def take_turns(coordinator: Coordinator, requests: list[PreparedRequest], rounds: int) -> list[str]:
    """Returns the table's cells for these requests. Each side goes first in every other turn."""
    turns = []
    for number, prepared in enumerate(requests * rounds):
        sides = {side: answer(coordinator, prepared, side) for side in (bool(number % 2), not number % 2)}
        turns.append((sides[False], sides[True]))
        note(f"turn {number + 1}: {speed(sides[False]):.1f} without, {speed(sides[True]):.1f} with")
    ratios = [speed(drafted) / speed(plain) for plain, drafted in turns]
    seconds = [sum(1 / speed(turn[side]) for turn in turns) for side in (0, 1)]
    last = [drafted.tokens[-1] for _, drafted in turns]
    same = sum(bits(plain) == bits(drafted) for plain, drafted in turns)
    return [
        *(median_and_range([speed(turn[side]) for turn in turns]) for side in (0, 1)),
        f"{seconds[0] / seconds[1]:.2f}x",
        f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{sum(token.accepted for token in last)} of {sum(token.drafted for token in last)}",
        f"{same} of {len(turns)}",
    ]


def speed(generation: Generation) -> float:
    assert generation.predicted_per_second, "an answer of one token has no speed"
    return generation.predicted_per_second


def bits(generation: Generation) -> list[tuple[int, float | None]]:
    return [(token.id, token.logprob) for token in generation.tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--devices", default="cpu,cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--draft", metavar="MODEL")
    parser.add_argument("--draft-max", type=int)
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=100, help="the most in an answer")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    settings = Settings(
        devices=args.devices,
        threads=args.threads,
        context=2048,
        speculation="on",
        draft=args.draft,
        draft_max=args.draft_max,
    )
    options = GenerationOptions(
        max_tokens=args.tokens, logprobs=True, sampling={"temperature": args.temp, "seed": 1}
    )
    model, rows = Processor(args.model, settings), []
    with run_plan(model.plan, model.checkpoint) as coordinator:
        for work, prompts in PROMPTS.items():
            note(work)
            requests = [model.chat([{"role": "user", "content": prompt}], options) for prompt in prompts]
            # Every timed answer then finds its prompt in the cache.
            for prepared in requests:
                answer(coordinator, replace(prepared, request=replace(prepared.request, max_tokens=2)), False)
            rows.append([work, *take_turns(coordinator, requests, args.rounds)])
    model.close()
    columns = [
        "work",
        "without, tokens/s",
        "with drafts",
        "ratio of the mean times per token",
        "ratio by turn",
        "drafts accepted",
    ]
    print_table([*columns, "answers with the same tokens and log-probabilities"], rows)


if __name__ == "__main__":
    main()
