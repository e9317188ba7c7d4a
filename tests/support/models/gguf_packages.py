"""The gguf package that knows a type: the released one, or else the later one in llama.cpp's source."""

import importlib
import sys
from functools import cache
from types import ModuleType

import gguf
import pytest

from tests.support.llama_cpp_source import find_source


def package_for(kind):
    return gguf if kind in gguf.GGMLQuantizationType.__members__ else _of_llama_cpp()


def type_named(kind):
    return package_for(kind).GGMLQuantizationType[kind]


def block_sizes(kind):
    """A block's values and bytes."""
    return package_for(kind).GGML_QUANT_SIZES[type_named(kind)]


def dequantize(data, ggml_type):
    return package_for(ggml_type.name).dequantize(data, ggml_type)


@cache
def _of_llama_cpp():
    """Its module `quants` alone, since others import the package by its usual name."""
    try:
        folder = find_source() / "gguf-py/gguf"
    except OSError as error:
        pytest.skip(f"PIPE_LLAMA_CPP_SOURCE is not set, and llama.cpp's source could not be fetched: {error}")
    sys.modules["llama_cpp_gguf"] = package = ModuleType("llama_cpp_gguf")
    package.__path__ = [str(folder)]
    return importlib.import_module("llama_cpp_gguf.quants")
