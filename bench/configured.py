"""This writes a GGUF file with the shapes of a transformers configuration, and random weights or none.

Matrices are Q4_K, or Q5_0 where their rows allow no more; gpt-oss's experts are MXFP4. The vocabulary is
synthetic. The named configurations state only what differs from transformers' defaults.
"""

import argparse
from pathlib import Path

from bench.support.models.configured import CONFIGURATIONS, configured_shape
from bench.support.models.random_files import create


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a config.json, or one of {', '.join(CONFIGURATIONS)}")
    parser.add_argument("output", type=Path, help="the GGUF file to create")
    parser.add_argument("--sparse", action="store_true", help="write the header alone; all weights are zero")
    args = parser.parse_args()
    if args.model not in CONFIGURATIONS and not Path(args.model).exists():
        parser.error(f"{args.model} is neither a file nor a known name")
    create(args.output, configured_shape(args.model), args.sparse)


if __name__ == "__main__":
    main()
