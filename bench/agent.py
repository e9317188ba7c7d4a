"""This runs an agent's workload: long conversations that take turns in a context that holds only one.

It times each return to a conversation, from RAM and after a restart, and short requests behind a long prompt.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from bench.reuse import draw_ids
from bench.support.report import note, print_table
from bench.support.serving.server import Refused, Server
from launch.cli.input import read_prompt
from pipe.formats.locate import open_model
from pipe.text.tokenizer.tokenizer import load_tokenizer
from pipe.units import ceil_div

CONVERSATIONS = 3
ANSWER_TOKENS, RESULT_TOKENS, SIDE_TOKENS = 32, 48, 16
OPENING_TOKENS = 2  # of a reasoning block, which the last conversation's template drops with the reasoning
LONG_TOKENS, CHUNK_TOKENS = 4000, 512
_SAVING_SECONDS = 3.0


class TimedAnswer(NamedTuple):
    """This is a greedy answer, with the seconds from sending its request to each of its chunks."""

    tokens: list[int]
    seconds: list[float]
    computed: int  # of the prompt's tokens


class Conversations:
    """This makes the same prompts for any server."""

    def __init__(self, model: Path, text: Path | None, tokens: int) -> None:
        tokenizer = load_tokenizer(open_model(model))
        self.model, self.context = model, max(tokens * 4 // 3, LONG_TOKENS + CHUNK_TOKENS)
        self._text = tokenizer.encode(read_prompt(str(text))) if text else None
        self._size, self._sides = tokenizer.size, count()
        self.first_turns = [
            self.ids(tokens + 7 * number, f"turn {number}") for number in range(CONVERSATIONS)
        ]

    def ids(self, length: int, seed: str) -> list[int]:
        return draw_ids(self._text, self._size, length, seed)

    def side_request(self) -> list[int]:
        return self.ids(SIDE_TOKENS, f"side {next(self._sides)}")

    def second_turns(self, answers: Sequence[TimedAnswer]) -> list[list[int]]:
        turns = [prompt + answer.tokens for prompt, answer in zip(self.first_turns, answers, strict=True)]
        turns[-1] = self.first_turns[-1][:-OPENING_TOKENS] + answers[-1].tokens[ANSWER_TOKENS // 2 :]
        return [turn + self.ids(RESULT_TOKENS, f"result {number}") for number, turn in enumerate(turns)]


class PipeRunner:
    """This starts pipe. Its files are set aside after the first turns, so that a restart finds only those."""

    name = "pipe"

    def __init__(self, workload: Conversations, folder: Path) -> None:
        self._workload, self._folder = workload, folder

    def start(self, *, restarts: bool) -> Server:
        flags = ["-c", str(self._workload.context), "-np", "4", "-ub", str(CHUNK_TOKENS), "--cache-dir"]
        return Server([self._workload.model, *flags, self._folder / str(restarts)], self._folder / "log")

    def after_first_turn(self, server: Server, number: int) -> None:
        if number == CONVERSATIONS - 1:
            time.sleep(_SAVING_SECONDS)
            shutil.copytree(self._folder / "False", self._folder / "True")

    def before_return(self, server: Server, number: int) -> dict[str, Any]:
        return {}


class LlamaServerRunner:
    """This starts llama-server, whose client has to save and restore each conversation for a restart."""

    def __init__(self, workload: Conversations, folder: Path, binaries: Path, flags: str) -> None:
        self.name = f"llama-server {flags}"
        self._folder, self._program = folder, [str(binaries / "llama-server")]
        sizes = (
            f"-c {workload.context} -np 4 -kvu -b {CHUNK_TOKENS} -ub {CHUNK_TOKENS} --cache-ram 8192 {flags}"
        )
        self._words: list[str | Path] = ["-m", workload.model, *sizes.split(), "--slot-save-path", folder]

    def start(self, *, restarts: bool) -> Server:
        server = Server(self._words, self._folder / "log", program=self._program)
        while server.ask("/health")[0] != 200:
            time.sleep(0.1)
        return server

    def after_first_turn(self, server: Server, number: int) -> None:
        self._slot(server, "save", number)

    def before_return(self, server: Server, number: int) -> dict[str, Any]:
        self._slot(server, "restore", number)
        return {"id_slot": 0}

    def _slot(self, server: Server, action: str, number: int) -> None:
        status, text = server.ask(f"/slots/0?action={action}", {"filename": f"{number}.slot"})
        if status != 200:
            raise Refused(status, text)


def complete(server: Server, prompt: list[int], new: int = ANSWER_TOKENS, **fields: Any) -> TimedAnswer:
    body = {"prompt": prompt, "n_predict": new, "temperature": 0, "ignore_eos": True, "stream": True}
    started, tokens, seconds = time.perf_counter(), [], []
    with server.request("/completion", body | fields) as response:
        if response.status != 200:
            raise Refused(response.status, response.read().decode())
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: ")):
            if "error" in event:
                raise RuntimeError(event["error"]["message"])
            tokens += event["tokens"]
            seconds.append(time.perf_counter() - started)
    return TimedAnswer(tokens, seconds, event["timings"]["prompt_n"])


def forget_pages(folder: Path) -> None:
    """Drops a folder's files from the page cache, so that the restart reads the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def behind_a_long_prompt(server: Server, workload: Conversations) -> str:
    """Sends one short request after another for as long as a long prompt is read."""
    waits = []
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(complete, server, workload.ids(LONG_TOKENS, "long"), 1)
        while not long.done():
            time.sleep(0.05)
            waits.append(complete(server, workload.side_request(), 1).seconds[0])
    chunk = long.result().seconds[0] / ceil_div(LONG_TOKENS, CHUNK_TOKENS)
    return f"{max(waits):.1f} s, {max(waits) / chunk:.1f} chunks"


@contextmanager
def beside_a_stream(server: Server, workload: Conversations, found: list[str]) -> Iterator[None]:
    """Notes the time between a stream's tokens: the longest during the block, and the median."""
    with ThreadPoolExecutor(1) as thread:
        stream = thread.submit(complete, server, workload.side_request(), 200)
        time.sleep(1)
        yield
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(stream.result().seconds)]
    found.append(f"{max(gaps):.0f} ms, {median(gaps):.0f} usually")


def measure(runner: PipeRunner | LlamaServerRunner, workload: Conversations, folder: Path) -> list[str]:
    firsts, from_ram, from_disk, beside = [], [], [], list[str]()
    with closing(runner.start(restarts=False)) as server:
        for number, prompt in enumerate(workload.first_turns):
            note(f"{runner.name}: first turn {number + 1} of {CONVERSATIONS}")
            complete(server, workload.side_request(), 8)
            firsts.append(complete(server, prompt, id_slot=0))
            runner.after_first_turn(server, number)
        turns = workload.second_turns(firsts)
        for turn in turns:
            complete(server, workload.side_request(), 8)
            from_ram.append(complete(server, turn))
        with beside_a_stream(server, workload, beside):
            complete(server, turns[0], 1)
    forget_pages(folder)
    with closing(runner.start(restarts=True)) as server:
        note(f"{runner.name}: after a restart")
        for number, turn in enumerate(turns):
            complete(server, workload.side_request(), 8)
            started, fields = time.perf_counter(), runner.before_return(server, number)
            spent, answer = time.perf_counter() - started, complete(server, turn, **fields)
            from_disk.append(answer._replace(seconds=[spent + answer.seconds[0]]))
        note(f"{runner.name}: reading everything again")
        again = [complete(server, turn, cache_prompt=False) for turn in turns]
        behind = behind_a_long_prompt(server, workload)
    cells = [", ".join(f"{each.seconds[0]:.0f}" for each in again)]
    for returns in (from_ram, from_disk):
        note(f"{runner.name} computed {[each.computed for each in returns]} tokens")
        least = min(cold.seconds[0] / warm.seconds[0] for cold, warm in zip(again, returns, strict=True))
        cells.append(", ".join(f"{each.seconds[0]:.2f}" for each in returns) + f" ({least:.0f}x)")
    alike = sum(
        warm.tokens == cold.tokens for warm, cold in zip(from_ram + from_disk, again * 2, strict=True)
    )
    return [workload.model.stem, runner.name, *cells, f"{alike} of {2 * CONVERSATIONS}", *beside, behind]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=6000, help="in each conversation's first prompt")
    parser.add_argument("--text", type=Path, help="take prompts from this file; default: random token ids")
    parser.add_argument("--llama-cpp", type=Path, metavar="BIN", help="the folder of llama-server")
    parser.add_argument("--llama-flags", action="append", help="each is a run; default: -fa on --no-repack")
    args = parser.parse_args()

    rows = []
    for model in args.models:
        for flags in [None, *((args.llama_flags or ["-fa on --no-repack"]) if args.llama_cpp else ())]:
            workload = Conversations(model, args.text, args.tokens)
            with tempfile.TemporaryDirectory(dir=model.parent) as name:  # on the model's disk
                folder = Path(name)
                runner = (
                    PipeRunner(workload, folder)
                    if flags is None
                    else LlamaServerRunner(workload, folder, args.llama_cpp, flags)
                )
                rows.append(measure(runner, workload, folder))
            note(" | ".join(rows[-1]))
    times = ["read again, s", "from RAM, s (least gain)", "after a restart, s (least gain)", "same tokens"]
    print_table(["file", "server", *times, "a stream's gap beside a return", "behind a long prompt"], rows)


if __name__ == "__main__":
    main()
