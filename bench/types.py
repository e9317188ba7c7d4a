"""This times pipe beside llama.cpp at its best setting, for each IQ type, Q2_0 and the small floats.

Each file has random weights, with all its matrices of one type, in the shape of granite 3.1 1B-A400M with
fewer layers and a smaller vocabulary.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf

from bench.speed import COLUMNS, SpeedSetup, compare
from bench.support.contenders import DECODE, PREFILL
from bench.support.models.random_blocks import SYMMETRIC
from bench.support.models.random_files import RandomTensor, Shape, create
from bench.support.models.shaped import Transformer
from bench.support.models.synthetic_vocabulary import SyntheticVocabulary
from bench.support.report import print_table
from pipe.formats.gguf.scales import USUALLY_SCALED

_SHOWN = 5  # columns; the others are about ik_llama.cpp
TYPES = (*SYMMETRIC, "F8_E4M3", "Q2_0")
_FILE_TYPES = {"MXFP4": 38, "Q2_0": 41, "F8_E4M3": 42}  # that the gguf package names otherwise, or lacks
_SCALE = 1 / 256


def _in_type(tensor: RandomTensor, kind: str) -> Iterator[RandomTensor]:
    """Yields a matrix in that type, with a scale of its own where published files have one."""
    if tensor.kind == "F32":
        yield tensor
    elif kind not in USUALLY_SCALED or tensor.name == "token_embd.weight":
        yield replace(tensor, kind=kind)
    else:
        yield replace(tensor, kind=kind, deviation=tensor.deviation / _SCALE)
        name = tensor.name.removesuffix("weight") + "scale"
        yield RandomTensor(name, "F32", tensor.shape[:-2] or (1,), _SCALE / 10, _SCALE)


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
    tensors = [part for tensor in shape.tensors for part in _in_type(tensor, kind)]
    file_type = _FILE_TYPES.get(kind) or gguf.LlamaFileType[f"MOSTLY_{kind}"]
    return replace(shape, tensors=tensors, file_type=file_type)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", required=True, type=Path, help="the folder that holds llama-bench")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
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
