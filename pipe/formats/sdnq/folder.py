"""This module finds the parameters of an SDNQ checkpoint of any architecture, under their own names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.json_files import read_settings
from pipe.formats.io.reads import read_values
from pipe.formats.safetensors import index_safetensors
from pipe.formats.sdnq.config import CONFIG_FILE, SdnqConfig, folder_config
from pipe.formats.sdnq.matrix import COMPANIONS, Matrix, assemble

Parameter = Tensor | Matrix

_SECOND_LEVEL = ("scale_2", "scale_zero_point", "zero_point_scale", "zero_point_2")


@dataclass(frozen=True)
class SdnqFolder:
    """This is an SDNQ checkpoint's config, stored tensors and parameters."""

    config: SdnqConfig | None
    tensors: Mapping[str, Tensor]  # as the files hold them
    parameters: Mapping[str, Parameter]

    def read(self, name: str) -> np.ndarray:
        """Returns a whole parameter as float32, with its SVD part added and its rotation undone."""
        parameter = self.parameters[name]
        if isinstance(parameter, Matrix):
            return parameter.values(range(parameter.shape[0]))
        return read_values(parameter, 0, math.prod(parameter.shape)).reshape(parameter.shape)


def read_folder(folder: Path) -> SdnqFolder:
    """Returns the index of a folder, and reads no weights. A checkpoint of floats alone needs no config."""
    config, tensors = folder_config(folder), index_safetensors(folder)
    if not tensors:
        raise InputError(f"{folder}: its .safetensors files hold no tensors")
    parameters: dict[str, Parameter] = dict(tensors)
    for name, weight in tensors.items():
        if not is_quantized(weight, tensors):
            continue
        stem = name.removesuffix("weight")
        if not config:
            raise _unscaled(weight)
        if extra := [stem + part for part in _SECOND_LEVEL if stem + part in tensors]:
            raise InputError(
                f"{weight.path}: {extra[0]} belongs to quantized scales, which are not supported"
            )
        companions = {part: tensors[stem + part] for part in COMPANIONS if stem + part in tensors}
        if "scale" not in companions:
            raise InputError(f"{weight.path}: {name} is {weight.type.name}, but {stem}scale is missing")
        parameters[name] = assemble(weight, companions, config.recipe(name))
        for tensor in companions.values():
            del parameters[tensor.name]
    return SdnqFolder(config, tensors, parameters)


def refuse_unscaled(folder: Path) -> None:
    """Refuses quantized weights in a checkpoint that has no SDNQ config.

    Another method's config gets the converter's answer.
    """
    if "quantization_config" not in read_settings(folder / "config.json", optional=True).metadata:
        for name, tensor in index_safetensors(folder).items():
            if name.endswith(".weight") and tensor.type.name in ("I8", "U8"):
                raise _unscaled(tensor)


def is_quantized(tensor: Tensor, tensors: Mapping[str, Tensor]) -> bool:
    if tensor.name.rpartition(".")[2] != "weight":
        return False
    if tensor.type.name not in ("F64", "F32", "F16", "BF16"):
        return True
    # SDNQ scales floats too. A scale of fewer axes is some architecture's own parameter.
    scale = tensors.get(tensor.name.removesuffix("weight") + "scale")
    return scale is not None and len(scale.shape) == len(tensor.shape) > 1


def _unscaled(weight: Tensor) -> InputError:
    return InputError(
        f"{weight.path}: {weight.name} holds {weight.type.name} codes, but neither {CONFIG_FILE} nor "
        "config.json has an SDNQ config that says how to scale them"
    )
