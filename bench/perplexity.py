"""This compares `pipe perplexity` on several placements with llama-perplexity, on Python's help texts."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import NamedTemporaryFile

from bench.support import llama_cpp
from bench.support.report import print_table
from pipe.formats.locate import open_model

PLACEMENTS = {"one stage": "--devices cpu", "two stages": "--devices cpu,cpu"}
OF_EXPERTS = {
    "pooled": "--devices cpu --experts pool",
    "paged": "--devices cpu --experts ssd --expert-cache 128MiB",
}


def own_perplexity(model: Path, flags: str) -> float:
    command = [sys.executable, "-m", "launch", "perplexity", str(model), "--json", *flags.split()]
    return float(json.loads(subprocess.check_output(command))["perplexity"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument(
        "--llama-cpp", required=True, type=Path, help="the folder that holds llama-perplexity"
    )
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=12)
    args = parser.parse_args()
    rows = []
    with NamedTemporaryFile("w", encoding="utf-8") as text:
        print(*topics.values(), file=text, flush=True)
        flags = f"-f {text.name} -c {args.context} --chunks {args.chunks}"
        for model in args.models:
            theirs = llama_cpp.perplexity(args.llama_cpp, model, flags)
            has_experts = any("_exps" in name for name in open_model(model).tensors)
            for name, placement in (PLACEMENTS | (OF_EXPERTS if has_experts else {})).items():
                own = own_perplexity(model, f"{flags} {placement}")
                rows.append([model.stem, name, f"{own:.4f}", f"{theirs:.4f}", f"{own / theirs - 1:+.2%}"])
    print_table(["file", "placement", "pipe", "llama-perplexity", "difference"], rows)


if __name__ == "__main__":
    main()
