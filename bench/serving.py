"""This times concurrent HTTP streams against the same requests given straight to the engine, taking turns."""

import argparse
import asyncio
import multiprocessing
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from statistics import median

from bench.support.report import median_and_range, note, print_table
from bench.support.serving.http_client import Json, events_of, fetch
from launch.frontend.options import GenerationOptions
from launch.frontend.processor import Processor
from launch.frontend.startup import run_plan
from launch.server.api.bodies import TextBody
from launch.server.app import make_app
from launch.server.auth import Access
from launch.server.hosting import listen, serving
from launch.server.service import Service
from pipe.engine.coordinator import Coordinator, Event
from pipe.protocol.request import Token
from pipe.settings import Settings

PROMPT_TOKENS = 8


def engine_speed(model: Processor, coordinator: Coordinator, bodies: list[Json]) -> float:
    requests = [TextBody.parse(body).prepare(model, GenerationOptions())[0].request for body in bodies]
    events: list[Event] = []
    ended = threading.Semaphore(0)

    def listen_to(event: Event) -> None:
        events.append(event)
        if not isinstance(event, Token) or event.finish:
            ended.release()

    started = time.perf_counter()
    for request in requests:
        coordinator.submit(request, listen_to)
    for _ in requests:
        ended.acquire()
    seconds = time.perf_counter() - started
    for event in events:
        if not isinstance(event, Token):
            raise event
    return len(events) / seconds


def http_speed(port: int, bodies: list[Json]) -> float:
    """Returns the tokens/s of all streams together. It runs in the clients' own process."""

    async def read_all() -> list[str]:
        return await asyncio.gather(*(fetch(port, "/v1/completions", body) for body in bodies))

    started = time.perf_counter()
    streams = asyncio.run(read_all())
    seconds = time.perf_counter() - started
    return sum(events_of(stream)[-1]["timings"]["predicted_n"] for stream in streams) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--devices", default="cpu,cpu")
    parser.add_argument("--runtime", default="auto")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64, help="per stream")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    context = 2 * args.streams * (PROMPT_TOKENS + args.tokens)
    settings = Settings(
        devices=args.devices, runtime=args.runtime, parallel=args.streams, context=context, speculation="off"
    )
    shared = {"stream": True, "max_tokens": args.tokens, "ignore_eos": True, "cache_prompt": False}
    engine, http = [], []
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
        closing(Processor(args.model, settings)) as model,
        listen("127.0.0.1", 0) as listener,
        serving(
            make_app(service := Service(model, "bench", GenerationOptions()), Access()),
            listener,
            service.most_connections,
        ),
        run_plan(model.plan, model.checkpoint) as coordinator,
    ):
        service.coordinator = coordinator
        generator, vocabulary = random.Random(0), range(model.tokenizer.size)
        for turn in range(args.rounds + 1):
            note(f"round {turn} of {args.rounds}" if turn else "warming up")
            bodies = [
                shared | {"prompt": generator.choices(vocabulary, k=PROMPT_TOKENS), "seed": seed}
                for seed in range(args.streams)
            ]
            engine.append(engine_speed(model, coordinator, bodies))
            http.append(clients.submit(http_speed, listener.getsockname()[1], bodies).result())
    del engine[0], http[0]
    ratio = median(through / direct for through, direct in zip(http, engine, strict=True))
    print_table(
        ["streams", "engine, tokens/s", "HTTP, tokens/s", "median ratio"],
        [[str(args.streams), median_and_range(engine), median_and_range(http), f"{ratio:.3f}x"]],
    )


if __name__ == "__main__":
    main()
