"""This measures the cpu back end's and llama.cpp's mean KL divergence from the same file in float32."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from bench.support import llama_cpp
from bench.support.logits import Evaluator, exact_backend, kl_divergence
from bench.support.report import note, print_table
from pipe.backends.cpu.backend import CpuBackend
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from pipe.planning.hardware.host import probe_host
from pipe.text.tokenizer.tokenizer import load_tokenizer

CONTEXT = 512


def sample_texts(checkpoint: Checkpoint, count: int) -> list[list[int]]:
    """Returns prose with some code that every machine has: the starts of Python's longest help topics."""
    tokenizer = load_tokenizer(checkpoint)
    longest = sorted(set(topics.values()), key=lambda text: (-len(text), text))[:count]
    return [tokenizer.encode(text, add_bos=True)[:CONTEXT] for text in longest]


def compare(path: Path, binaries: Path, count: int) -> list[str]:
    checkpoint = open_model(path)
    model, texts = load_model(checkpoint), sample_texts(checkpoint, count)
    scored = llama_cpp.scored_rows(CONTEXT)
    note(f"{path.name}: float32")
    exact = Evaluator(model, exact_backend, CONTEXT)
    references = [exact.logits(text, CONTEXT, scored) for text in texts]

    note(f"{path.name}: pipe")
    kernels = Evaluator(model, partial(CpuBackend, threads=probe_host().cores), CONTEXT)
    pairs = list(zip(references, texts, strict=True))
    prefill, decode = (
        float(
            np.mean(
                [kl_divergence(reference, kernels.logits(text, chunk, scored)) for reference, text in pairs]
            )
        )
        for chunk in (CONTEXT, 1)
    )

    note(f"{path.name}: llama.cpp")
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp.write_reference(Path(folder) / "reference", texts, references)
        theirs = dict(llama_cpp.divergences(binaries, path, Path(folder) / "reference", CONTEXT))
    best = min(theirs.values())
    return [
        path.stem,
        *(f"{value:.5f}" for value in (prefill, decode, best)),
        f"{max(prefill, decode) / best:.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument(
        "--llama-cpp", required=True, type=Path, help="the folder that holds llama-perplexity"
    )
    parser.add_argument("--texts", type=int, default=6, choices=range(1, 21), metavar="1-20")
    args = parser.parse_args()
    rows = [compare(path, args.llama_cpp, args.texts) for path in args.models]
    print_table(
        ["file", "pipe, prefill", "pipe, decode", "llama.cpp, its best setting", "pipe's worse, over that"],
        rows,
    )


if __name__ == "__main__":
    main()
