"""This writes a GGUF file with the shapes and types of a well-known model, and random weights or none.

Such files serve to plan, and to measure speed and memory. Their vocabulary is synthetic and their text noise.
"""

import argparse
from pathlib import Path

from bench.support.models.flash_shaped import FLASH_MODELS, flash_model_shape
from bench.support.models.random_files import create
from bench.support.models.shaped import MODELS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", choices=[*MODELS, *FLASH_MODELS], help="tinyllama is Q2_K, and most are Q4_K_M"
    )
    parser.add_argument("output", type=Path, help="the GGUF file to create")
    parser.add_argument("--sparse", action="store_true", help="write the header alone; all weights are zero")
    parser.add_argument("--short", action="store_true", help="of a Flash model, write few layers and experts")
    args = parser.parse_args()
    if args.short and args.model in MODELS:
        parser.error(f"--short is only for {', '.join(FLASH_MODELS)}")
    shape = MODELS[args.model].shape() if args.model in MODELS else flash_model_shape(args.model, args.short)
    create(args.output, shape, args.sparse)


if __name__ == "__main__":
    main()
