"""This quantizes a real model with sdnq and with pipe, and compares the weights and logits that both read."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from bench.support.logits import Evaluator, exact_backend, kl_divergence
from bench.support.report import note, print_table
from bench.support.sdnq_package import Release, dequantized, logits, release
from pipe.backends.cpu.backend import CpuBackend
from pipe.formats.conversion.download import fetch_checkpoint
from pipe.formats.locate import open_model
from pipe.formats.sdnq.config import parse_config
from pipe.formats.sdnq.convert import convert_to_sdnq
from pipe.formats.sdnq.folder import read_folder
from pipe.formats.sources import HubRepo, parse_source
from pipe.models.registry import load_model
from pipe.text.tokenizer.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS: dict[str, dict[str, Any]] = {
    "int8": {"weights_dtype": "int8", "use_quantized_matmul": True},
    "uint4": {"weights_dtype": "uint4"},
    "uint4, SVD, Hadamard": {"weights_dtype": "uint4", "use_svd": True, "use_hadamard": True},
}
TEXT = (
    "A lighthouse keeper climbed the stairs every evening, trimmed the wick, and wrote the weather in a "
    "book. In winter the ships passed far out, and he counted their lamps until the fog came in from the sea."
)
FLOAT_TOKENS = 31  # from 32 on, sdnq rounds activations


def model_folder(model: str) -> Path:
    source = parse_source(model)[0]
    return fetch_checkpoint(source) if isinstance(source, HubRepo) else source


def compare(sdnq: Release, folder: Path) -> list[str]:
    theirs, ours, checkpoint = sdnq.load(folder), read_folder(folder), open_model(folder)
    weights = max(float(np.abs(ours.read(name) - each).max()) for name, each in dequantized(theirs).items())
    tokens, model = load_tokenizer(checkpoint).encode(TEXT)[:FLOAT_TOKENS], load_model(checkpoint)
    expected = logits(theirs, tokens)
    exact, fast = (
        Evaluator(model, backend, len(tokens)).logits(tokens, len(tokens))
        for backend in (exact_backend, CpuBackend)
    )
    figures = (weights, np.abs(exact - expected).max(), kl_divergence(expected, fast).mean())
    return [f"{figure:.1e}" if figure else "0" for figure in figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a safetensors folder or a hub name")
    parser.add_argument("--also", type=Path, help="a folder that holds another release of sdnq")
    args = parser.parse_args()
    source, rows = model_folder(args.model), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        for sdnq in [release(), *([release(args.also)] if args.also else [])]:
            for label, settings in SETTINGS.items():
                for writer in ("sdnq", "pipe"):
                    if writer == "sdnq":
                        sdnq.quantize(source, folder, settings)
                    else:
                        config = json.dumps(settings | {"sdnq_version": sdnq.version}).encode()
                        convert_to_sdnq(source, folder, parse_config(Path(label), config))
                    rows.append([sdnq.version, label, writer, *compare(sdnq, folder)])
                    note(" | ".join(rows[-1]))
                    shutil.rmtree(folder)
    print_table(["sdnq", "settings", "written by", "weights", "logits, torch", "KL, cpu"], rows)


if __name__ == "__main__":
    main()
