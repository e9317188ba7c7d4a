"""This makes the model files, and measures every figure of docs/performance.md. It takes some hours."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from bench.support.report import note
from pipe.formats.locate import DEFAULT_MODEL

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKOUT = Path(__file__).parents[1]

# In the order of their making, each with its command.
FILES = {
    "smol": ("smol-Q8_0.gguf", f"{{python}} -m launch convert {SMALL_MODEL} {{smol}}"),
    "q8": ("granite-Q8_0.gguf", f"{{python}} -m launch convert {DEFAULT_MODEL} {{q8}}"),
    "f16": ("granite-f16.gguf", f"{{python}} -m launch convert {DEFAULT_MODEL} {{f16}} --outtype f16"),
    "q4": ("granite-Q4_K_M.gguf", "{llama}/llama-quantize {f16} {q4} Q4_K_M"),
    "q5": ("granite-Q5_K_M.gguf", "{llama}/llama-quantize {f16} {q5} Q5_K_M"),
    "ling": ("ling-shaped.gguf", "{python} -m bench.ling_shaped {ling}"),
    "dense": ("8b-shaped.gguf", "{python} -m bench.shaped llama3-8b {dense}"),
    "qwen": ("qwen3.8-short.gguf", "{python} -m bench.shaped qwen3.8-flash-next {qwen} --short"),
    "glm": ("glm-5.3-short.gguf", "{python} -m bench.shaped glm-5.3-flash {glm} --short"),
    "deepseek": ("deepseek-v4-short.gguf", "{python} -m bench.shaped deepseek-v4-flash {deepseek} --short"),
}
# Modules of bench, with their arguments.
BENCHMARKS = {
    "speed": "{q4} {ling} {dense} --llama-cpp {llama} {ik} --plot {folder}/speed.png",
    "depth": "{qwen} {glm} {deepseek} --llama-cpp {llama}",
    "accuracy": "{smol} {q4} {q5} {q8} --llama-cpp {llama} --texts 2",
    "accuracy:ling": "{ling} --llama-cpp {llama} --texts 1",
    "perplexity": "{smol} {q4} {q8} --llama-cpp {llama}",
    "estimates": "{smol} {q4} {q8} {ling} {dense}",
    "parity": f"{SMALL_MODEL} {DEFAULT_MODEL}",
    "types": "--llama-cpp {llama}",
    "sdnq_speed": "",
    "speculation": "{q4}",
    "prediction_head": "--folder {folder} --acceptance 0.8 0.2",
    "prediction_head:dense": "--folder {folder} --acceptance 0.8 0.2 --shape qwen35 --rounds 6",
    "prediction_head:paged": "--folder {folder} --ram 1GiB",
    "scaling": "{q8} --rounds 3",
    "pool": "{q8} --rounds 3",
    "paging_budget": "{ling}",
    "paging_speed": "{ling}",
    "paging_hits": "{q4} --rounds 7",
    "expert_hits": "{q4} " + " ".join(f"--share {share}" for share in (0.05, 0.1, 0.2, 0.33, 0.5, 0.7, 0.9)),
    "memory": "{q8} {qwen} {glm} {deepseek} --prompt-tokens 2600 --commands launch",
    "scheduler": "{smol}",
    "serving": "{q4}",
    "soak": "{smol} -np 16 -c 8192",
    "reuse": "{q8} --text docs/architecture.md --rounds 1",
    "reuse:ling": "{ling} --rounds 1",
    "agent": "{q4} --text docs/architecture.md --llama-cpp {llama} "
    "--llama-flags='-fa on --no-repack' --llama-flags='-fa off'",
    "agent:ling": "{ling} --text docs/architecture.md --llama-cpp {llama}",
    "recovery": "{q8} --kills 9 --lost-nodes 0",
    "chaos": "{q4}",
    "traffic": "{q4} --ram 450MiB",
    "traffic:ling": "{ling} --ram 1GiB",
    "traffic:ray": "{q4} --ram 900MiB --devices cpu,cpu",
    "traffic:roomy": "{q4} --ram 1280MiB -c 4096",
    "two_hosts": "{q4} --llama-cpp {llama}",
    "startup": "{smol}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model files (30 GB) and the results")
    parser.add_argument("--llama-cpp", required=True, type=Path, help="the folder of its programs")
    parser.add_argument("--ik", type=Path, help="the folder that holds ik_llama.cpp's llama-bench")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    args = parser.parse_args()
    folder = args.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    paths = {key: folder / name for key, (name, _) in FILES.items()}
    places = {**paths, "folder": folder, "llama": args.llama_cpp.absolute(), "python": sys.executable}
    words = {key: shlex.quote(str(place)) for key, place in places.items()}
    words["ik"] = shlex.join(["--ik", str(args.ik.absolute())]) if args.ik else ""

    def command(template: str) -> list[str]:
        note(line := template.format(**words))
        return shlex.split(line)

    for key, (name, template) in FILES.items():
        if not paths[key].exists() and subprocess.run(command(template), cwd=CHECKOUT).returncode:
            raise SystemExit(f"could not make {name}")
    failed = []
    for name in args.only:
        with (folder / f"{name.replace(':', '-')}.md").open("w") as results:
            template = f"{{python}} -m bench.{name.partition(':')[0]} {BENCHMARKS[name]}"
            if subprocess.run(command(template), cwd=CHECKOUT, stdout=results).returncode:
                failed.append(name)
    note(f"The results are in {folder}")
    if failed:
        raise SystemExit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
