"""This writes a 4.5 GiB GGUF of random weights with the shapes and types of Ling-3.0-tiny Q4_K_M.

It serves to measure speed and memory. Its vocabulary is synthetic, and the text it generates is noise.
"""

import argparse
from pathlib import Path

from bench.support.models.ling_shaped import ling_tiny
from bench.support.models.random_files import create


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the GGUF file to create")
    create(parser.parse_args().output, ling_tiny())


if __name__ == "__main__":
    main()
