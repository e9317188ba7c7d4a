"""This measures pipe's and llama.cpp's mean KL divergence from the same file in float32."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from bench.support import llama_cpp
from bench.support.logits import Evaluator, exact_backend, gpu_backend, kl_divergence
from bench.support.report import note, print_table
from pipe.backends.cpu.backend import CpuBackend
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from pipe.planning.hardware.host import probe_host
from pipe.text.tokenizer.tokenizer import load_tokenizer
from tests.support.emulator.machine import emulated_gpus

CONTEXT = 512


def sample_texts(checkpoint: Checkpoint, count: int) -> list[list[int]]:
    """Returns prose with some code that every machine has: the starts of Python's longest help topics."""
    tokenizer = load_tokenizer(checkpoint)
    longest = sorted(set(topics.values()), key=lambda text: (-len(text), text))[:count]
    return [tokenizer.encode(text, add_bos=True)[:CONTEXT] for text in longest]


def compare(path: Path, binaries: Path, count: int, device: str) -> list[str]:
    checkpoint = open_model(path)
    model, texts = load_model(checkpoint), sample_texts(checkpoint, count)
    scored = llama_cpp.scored_rows(CONTEXT)
    note(f"{path.name}: float32")
    in_float32 = Evaluator(model, exact_backend, CONTEXT)
    references = [in_float32.logits(text, CONTEXT, scored) for text in texts]

    note(f"{path.name}: pipe")
    backend = partial(CpuBackend, threads=probe_host().cores) if device == "cpu" else gpu_backend
    kernels, pairs = Evaluator(model, backend, CONTEXT), list(zip(references, texts, strict=True))
    own = [
        float(np.mean([kl_divergence(exact, kernels.logits(text, chunk, scored)) for exact, text in pairs]))
        for chunk in _chunks(device).values()
    ]

    note(f"{path.name}: llama.cpp")
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp.write_reference(Path(folder) / "reference", texts, references)
        theirs = dict(llama_cpp.divergences(binaries, path, Path(folder) / "reference", CONTEXT))
    best = min(theirs.values())
    return [
        path.stem,
        *(f"{value:.5f}" for value in (*own, best)),
        f"{max(own) / best:.2f}x",
    ]


def _chunks(device: str) -> dict[str, int]:
    """Returns the sizes of chunk that are measured. The emulator would take hours to decode."""
    return {"pipe, prefill": CONTEXT} | ({} if device == "emulator" else {"pipe, decode": 1})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument(
        "--llama-cpp", required=True, type=Path, help="the folder that holds llama-perplexity"
    )
    parser.add_argument("--texts", type=int, default=6, choices=range(1, 21), metavar="1-20")
    parser.add_argument("--device", choices=("cpu", "cuda:0", "emulator"), default="cpu")
    args = parser.parse_args()
    if args.device == "emulator":
        os.environ |= emulated_gpus(16 << 30)
    rows = [compare(path, args.llama_cpp, args.texts, args.device) for path in args.models]
    print_table(
        ["file", *_chunks(args.device), "llama.cpp, its best setting", "pipe's worse, over that"], rows
    )


if __name__ == "__main__":
    main()
