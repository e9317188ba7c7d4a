"""This writes a GGUF file with the shapes and types of a well-known model, and random weights or none.

Such files serve to plan, and to measure speed and memory. Their vocabulary is synthetic and their text noise.
"""

import argparse
from pathlib import Path

from bench.support.models.random_files import create
from bench.support.models.shaped import MODELS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS, help="tinyllama is Q2_K, and the others are Q4_K_M")
    parser.add_argument("output", type=Path, help="the GGUF file to create")
    parser.add_argument("--sparse", action="store_true", help="write the header alone; all weights are zero")
    args = parser.parse_args()
    create(args.output, MODELS[args.model].shape(), args.sparse)


if __name__ == "__main__":
    main()
