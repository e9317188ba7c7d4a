"""This compares the float32 logits of real models, through pipe's own converter, with transformers'."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from bench.accuracy import CONTEXT, sample_texts
from bench.support.logits import Evaluator, exact_backend
from bench.support.report import print_table
from pipe.formats.conversion.convert import convert
from pipe.formats.gguf.reader import open_gguf
from pipe.models.registry import load_model


def compare(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        convert(name, Path(folder) / "model.gguf", "f32")
        checkpoint = open_gguf(Path(folder) / "model.gguf")
        (text,) = sample_texts(checkpoint, 1)
        ours = Evaluator(load_model(checkpoint), exact_backend, CONTEXT).logits(text, 128)
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        theirs = model(torch.tensor([text])).logits[0].numpy()
    agreeing = (ours.argmax(1) == theirs.argmax(1)).sum()
    return [
        name,
        f"{np.abs(ours - theirs).max():.1e}",
        f"{np.abs(theirs).max():.1f}",
        f"{agreeing} of {len(text)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="hub names or safetensors folders")
    rows = [compare(name) for name in parser.parse_args().models]
    print_table(["model", "largest difference", "largest logit", "same best token"], rows)


if __name__ == "__main__":
    main()
