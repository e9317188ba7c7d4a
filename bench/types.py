"""This times pipe beside llama.cpp at its best setting, for each IQ type and MXFP4.

Each file has random weights, with all its matrices of one type, in the shape of granite 3.1 1B-A400M with
fewer layers and a smaller vocabulary.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf

from bench.speed import COLUMNS, SpeedSetup, compare
from bench.support.contenders import DECODE, PREFILL
from bench.support.models.random_blocks import SYMMETRIC
from bench.support.models.random_files import Shape, create
from bench.support.models.shaped import Transformer
from bench.support.models.synthetic_vocabulary import SyntheticVocabulary
from bench.support.report import print_table

_SHOWN = 5  # columns; the others are about ik_llama.cpp


def granite_like(kind: str, layers: int) -> Shape:
    shape = Transformer(
        name=f"{layers} layers of granite 3.1 1B-A400M",
        layers=layers,
        width=1024,
        heads=16,
        kv_heads=8,
        head_width=64,
        hidden=512,
        context=131_072,
        vocabulary=SyntheticVocabulary(10_240, "llama-bpe", first_control=10_176),
        experts=32,
        used=8,
        expert_hidden=512,
    ).shape()
    tensors = [tensor if tensor.kind == "F32" else replace(tensor, kind=kind) for tensor in shape.tensors]
    file_type = gguf.LlamaFileType["MOSTLY_MXFP4_MOE" if kind == "MXFP4" else f"MOSTLY_{kind}"]
    return replace(shape, tensors=tensors, file_type=file_type)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", required=True, type=Path, help="the folder that holds llama-bench")
    parser.add_argument("--types", nargs="+", choices=SYMMETRIC, default=SYMMETRIC)
    parser.add_argument("--layers", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    setup = SpeedSetup(args.llama_cpp, threads=args.threads, rounds=args.rounds, works=(PREFILL, DECODE))
    rows = []
    for kind in args.types:
        with TemporaryDirectory() as folder:
            model = Path(folder) / f"{kind}.gguf"
            create(model, granite_like(kind, args.layers))
            rows += [cells[:_SHOWN] for cells, _ in compare(model, setup)]
    print_table(["random weights", *COLUMNS[1:_SHOWN]], rows)


if __name__ == "__main__":
    main()
