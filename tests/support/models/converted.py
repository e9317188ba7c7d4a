"""The random models of architectures.py as GGUF files without a vocabulary."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from pipe.formats.conversion.config import read_config
from pipe.formats.conversion.describe import describe_weights
from pipe.formats.conversion.writer import lay_out, write_gguf
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.safetensors import index_safetensors
from tests.support.llama_cpp_converter import convert_all
from tests.support.llama_cpp_source import source_or_skip
from tests.support.models.architectures import CASES, CONVERTIBLE, save_model

FUSED = {"qwen2": [], "qwen35moe": ["--fuse-gate-up-exps"], "gemma4-e2b": []}


def converted(case, path, quant="F32"):
    """From pipe's converter, at `path`, if the case is convertible."""
    if case not in CONVERTIBLE:
        return from_llama_cpp(case, quant)
    folder = save_model(case, path.with_suffix(""))
    family, tensors = read_config(folder), index_safetensors(folder)
    metadata = {f"{family.architecture}.{key}": value for key, value in family.keys.items()}
    metadata["general.architecture"] = family.architecture
    write_gguf(path, lay_out(metadata, describe_weights(folder, tensors), tensors, quant), tensors)
    return open_gguf(path)


def from_llama_cpp(case, variant="F32"):
    """Shared by all callers. Other variants are "fused", for FUSED, and "Q8_0", where not convertible."""
    return open_gguf(Path(_conversion().result().name) / f"{case}.{variant.lower()}.gguf")


@cache
def _conversion():
    """A future keeps a failure too, so that not every test repeats it."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_all_from_llama_cpp)


def _all_from_llama_cpp():
    """All at once, since the converter takes seconds to start. The folder goes when the process ends."""
    source, scratch, jobs = source_or_skip(), tempfile.TemporaryDirectory(), []
    for case in CASES:
        folder = save_model(case, Path(scratch.name) / case)
        jobs.append((folder, f"{folder}.f32.gguf"))
        if case in FUSED:
            jobs.append((folder, f"{folder}.fused.gguf", "--fuse-qkv", *FUSED[case]))
        if case not in CONVERTIBLE:
            jobs.append((folder, f"{folder}.q8_0.gguf", "--outtype", "q8_0"))
    convert_all(source, jobs)
    return scratch
