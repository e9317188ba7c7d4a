"""This times one stream with an MTP head and with no drafts, taking turns. Acceptance is SIMULATED.

The head has random weights. It does all of its work, but each draft is then replaced: with the given chance
by the answer's own token, and else by a wrong one. The head always claims to be sure, so pipe must find out.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from bench.support.models.ling_shaped import ling_tiny
from bench.support.models.qwen35_shaped import qwen35_dense
from bench.support.models.random_files import Shape, create
from bench.support.report import median_and_range, note, print_table
from launch.frontend.startup import run_plan
from pipe.engine.coordinator import Coordinator
from pipe.errors import InputError
from pipe.formats.locate import open_model
from pipe.planning.hardware.measured import cpu_name
from pipe.planning.planner import make_plan
from pipe.protocol.messages import SampleRequest
from pipe.protocol.request import Request, Token
from pipe.settings import AUTO_ON_OFF, Settings
from pipe.settings.sampling import SamplingParams
from pipe.worker.sampler import Logits, sample_draft

SHAPES: dict[str, Callable[[], Shape]] = {"ling": partial(ling_tiny, mtp=True), "qwen35": qwen35_dense}
PROMPT_TOKENS, WARM_UP_TOKENS = 64, 16


@contextmanager
def simulated_acceptance(text: list[int], chance: float, generator: random.Random) -> Iterator[None]:
    def draft(logits: Logits, earlier: SampleRequest, token: int) -> tuple[SampleRequest, int, float] | None:
        if not (drawn := sample_draft(logits, earlier, token)) or drawn[0].position >= len(text):
            return drawn
        right = text[drawn[0].position]
        return (
            drawn[0],
            right if generator.random() < chance else (right + generator.randrange(1, 64)) % len(logits),
            1.0,
        )

    with mock.patch("pipe.worker.mtp.sample_draft", draft):
        yield


def take_turn(
    plain: Coordinator, drafting: Coordinator, acceptance: float, tokens: int, seed: int
) -> tuple[list[Token], list[Token]]:
    generator = random.Random(seed)
    prompt = generator.choices(range(plain.plan.vocab_size), k=PROMPT_TOKENS)
    # Greedy text would loop, and so use few experts and get drafts from the context.
    sampling = SamplingParams(temperature=2, top_k=40, top_p=1, min_p=0, seed=seed)
    request = Request(prompt=prompt, max_tokens=tokens + 1, sampling=sampling)
    without = list(plain.generate(request))
    with simulated_acceptance(prompt + [token.id for token in without], acceptance, generator):
        return without, list(drafting.generate(request))


def measure(
    model: Path, settings: Settings, acceptances: list[float], tokens: int, rounds: int
) -> Iterator[dict[str, Any]]:
    checkpoint = open_model(model)
    with run_plan(make_plan(checkpoint, replace(settings, speculation="off", mtp="off"))) as plain:
        for acceptance in acceptances:
            with run_plan(make_plan(checkpoint, settings)) as drafting:  # anew, so that it has learnt nothing
                take_turn(plain, drafting, acceptance, WARM_UP_TOKENS, seed=0)
                turns, speeds = [], list[list[float]]()
                for seed in range(1, rounds + 1):
                    turns.append(take_turn(plain, drafting, acceptance, tokens, seed))
                    speeds.append([tokens / (answer[-1].time - answer[0].time) for answer in turns[-1]])
                    note(
                        f"{model.stem} at {acceptance}: {speeds[-1][0]:.1f} without, {speeds[-1][1]:.1f} with"
                    )
                without, drafted = zip(*speeds, strict=True)
                yield {
                    "file": model.name,
                    "acceptance": acceptance,
                    "speedup": sum(1 / speed for speed in without) / sum(1 / speed for speed in drafted),
                    "head_loaded": bool(drafting.plan.mtp),
                    "tokens_per_second": {"without": without, "with": drafted},
                    "drafted": sum(answer[-1].drafted for _, answer in turns),
                    "accepted": sum(answer[-1].accepted for _, answer in turns),
                    "same_tokens": all(
                        [each.id for each in one] == [each.id for each in other] for one, other in turns
                    ),
                }


def show(results: list[dict[str, Any]]) -> None:
    columns = [
        "file",
        "simulated acceptance",
        "without, tokens/s",
        "with",
        "speedup",
        "drafts accepted",
        "same tokens",
    ]
    rows = [
        [
            *(
                each["file"],
                str(each["acceptance"]),
                *map(median_and_range, each["tokens_per_second"].values()),
            ),
            f"{each['speedup']:.2f}x",
            f"{each['accepted']} of {each['drafted']}" if each["head_loaded"] else "the plan has no head",
            "yes" if each["same_tokens"] else "NO",
        ]
        for each in results
    ]
    print_table(columns, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a file with a head (default: one of --shape)")
    parser.add_argument("--shape", choices=SHAPES, default="ling", help="of a file with random weights")
    parser.add_argument(
        "--folder", type=Path, help="keeps that file of up to 5 GB (default: a temporary one)"
    )
    parser.add_argument("--acceptance", nargs="+", type=float, default=[0.8], help="from 0 to 1")
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--ram", help="as in 1GiB")
    parser.add_argument("--mtp", choices=AUTO_ON_OFF, default="auto")
    parser.add_argument("--tokens", type=int, default=64, help="in an answer")
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--json", action="store_true", help="print one object for each acceptance")
    args = parser.parse_args()
    if not all(0 <= each <= 1 for each in args.acceptance) or min(args.tokens, args.rounds) < 1:
        parser.error("--acceptance must be from 0 to 1, and --tokens and --rounds at least 1")
    with ExitStack() as stack:
        if not (model := args.model):
            folder = args.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if not (model := folder / f"{args.shape}-mtp.gguf").exists():
                create(model, SHAPES[args.shape]())
        try:
            given = {"devices": args.devices, "ram": args.ram, "mtp": args.mtp, "context": 4096}
            settings = Settings.from_keywords(**given, runtime="local")  # the simulation is in this process
            results = list(measure(model, settings, args.acceptance, args.tokens, args.rounds))
        except InputError as error:
            raise SystemExit(str(error)) from None
    if not args.json:
        show(results)
    for each in results if args.json else ():
        print(json.dumps({"version": 1, "simulation": "of acceptance", "cpu": cpu_name(), **each}))


if __name__ == "__main__":
    main()
