"""This wraps the real sdnq package as an oracle: the installed release, or another in some folder."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.quantizers import auto

_VOCABULARY_FILES = ("tokenizer*", "special_tokens_map.json", "chat_template.jinja")


class Release:
    """A release is one imported version of the sdnq package."""

    def __init__(self, package: Any) -> None:
        self.package, self.version = package, package.common.sdnq_version
        # Without Triton, 0.1.9 refuses use_quantized_matmul, though it then runs on plain torch.
        package.quantizer.check_torch_compile = lambda: True

    def quantize(self, source: Path, output: Path, settings: Mapping[str, Any], **saving: Any) -> None:
        config = self.package.SDNQConfig(**settings)
        model = self.load(source, "auto", quantization_config=config)
        model.hf_quantizer = None  # that of 0.1.9 hands transformers 5 a model for a state dict
        self.package.save_sdnq_model(model, output, **saving)
        for pattern in _VOCABULARY_FILES:
            for path in source.glob(pattern):
                shutil.copyfile(path, output / path.name)

    def load(self, folder: Path, dtype: Any = torch.float32, **options: Any) -> Any:
        """Loads a model through transformers, as users do.

        Raises if a tensor could not be placed, of which transformers only warns.
        """
        auto.AUTO_QUANTIZER_MAPPING["sdnq"] = self.package.SDNQQuantizer
        auto.AUTO_QUANTIZATION_CONFIG_MAPPING["sdnq"] = self.package.SDNQConfig
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, **options
        )
        model, report = loaded
        if any(report.values()):
            raise ValueError(f"sdnq {self.version} does not load {folder} cleanly: {report}")
        return model.eval()


@cache
def release(site: Path | None = None, compiled: bool = False) -> Release:
    """Imports sdnq, from `site` if given: see `pip install --no-deps --target SITE sdnq==VERSION`.

    Left alone, sdnq uses torch.compile, which takes long to start. It reads the choice when it is imported.
    """
    os.environ["SDNQ_USE_TORCH_COMPILE"] = str(int(compiled))
    if site is None:
        return Release(importlib.import_module("sdnq"))
    name = f"sdnq_{len(sys.modules)}"  # its imports are relative, so releases can be loaded side by side
    spec = importlib.util.spec_from_file_location(name, site / "sdnq" / "__init__.py")
    assert spec and spec.loader
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return Release(package)


def dequantized(model: torch.nn.Module) -> dict[str, np.ndarray]:
    """Returns the package's own values of each quantized weight."""
    found = {}
    for name, layer in model.named_modules():
        if decoder := getattr(layer, "sdnq_dequantizer", None):
            parts = {
                part: getattr(layer, part) for part in ("weight", "scale", "zero_point", "svd_up", "svd_down")
            }
            values = decoder(**parts, skip_quantized_matmul=decoder.use_quantized_matmul, dtype=torch.float32)
            found[f"{name}.weight"] = values.detach().float().numpy()
    return found


def logits(model: Any, tokens: Sequence[int]) -> np.ndarray:
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().numpy()
