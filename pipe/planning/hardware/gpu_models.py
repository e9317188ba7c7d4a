"""This describes GPUs that are not here: common models by their data sheets, and any other by its size."""

import re
from typing import NamedTuple

from pipe.backends.cuda.device.discovery import Gpu

_CONTEXT_BYTES = 400 << 20
_STAGED_BYTES_PER_SECOND = 6e9
_SHARE_OF_SHEET = 0.9  # of the memory bandwidth, that a plain read reaches
_LANE_BYTES_PER_SECOND = {1: 0.2e9, 3: 0.75e9, 4: 1.5e9, 5: 3e9}  # of uploads, by PCIe's generation
_TURING, _AMPERE, _ADA, _BLACKWELL = (7, 5), (8, 6), (8, 9), (12, 0)


class GpuModel(NamedTuple):
    """These are the figures of one model of GPU."""

    gib: int
    gigabytes_per_second: float
    teraflops: float  # in float32
    tensor_teraflops: float  # in float16 with float32 sums; 0 without usable tensor cores
    capability: tuple[int, int]
    pcie: int  # the generation
    lanes: int = 16


GPU_MODELS = {
    "gtx1660super": GpuModel(6, 336, 5.0, 0, _TURING, 3),
    "rtx2060": GpuModel(6, 336, 6.5, 26, _TURING, 3),
    "rtx2060-12gb": GpuModel(12, 336, 7.2, 29, _TURING, 3),
    "rtx2070": GpuModel(8, 448, 7.5, 30, _TURING, 3),
    "rtx2080": GpuModel(8, 448, 10.1, 40, _TURING, 3),
    "rtx2080ti": GpuModel(11, 616, 13.4, 54, _TURING, 3),
    "t4": GpuModel(16, 320, 8.1, 65, _TURING, 3),
    # Its arithmetic is throttled, and the workarounds are taken to reach half of 11.1 TFLOPS.
    "cmp50hx": GpuModel(10, 560, 5.5, 0, _TURING, 1, lanes=4),
    "rtx3060": GpuModel(12, 360, 12.7, 25, _AMPERE, 4),
    "rtx3060ti": GpuModel(8, 448, 16.2, 32, _AMPERE, 4),
    "rtx3070": GpuModel(8, 448, 20.3, 41, _AMPERE, 4),
    "rtx3080": GpuModel(10, 760, 29.8, 60, _AMPERE, 4),
    "rtx3080ti": GpuModel(12, 912, 34.1, 68, _AMPERE, 4),
    "rtx3090": GpuModel(24, 936, 35.6, 71, _AMPERE, 4),
    "rtx3090ti": GpuModel(24, 1008, 40.0, 80, _AMPERE, 4),
    "rtxa6000": GpuModel(48, 768, 38.7, 155, _AMPERE, 4),
    "rtx4060": GpuModel(8, 272, 15.1, 30, _ADA, 4, lanes=8),
    "rtx4060ti": GpuModel(8, 288, 22.1, 44, _ADA, 4, lanes=8),
    "rtx4060ti-16gb": GpuModel(16, 288, 22.1, 44, _ADA, 4, lanes=8),
    "rtx4070": GpuModel(12, 504, 29.1, 58, _ADA, 4),
    "rtx4070super": GpuModel(12, 504, 35.5, 71, _ADA, 4),
    "rtx4070ti": GpuModel(12, 504, 40.1, 80, _ADA, 4),
    "rtx4070tisuper": GpuModel(16, 672, 44.1, 88, _ADA, 4),
    "rtx4080": GpuModel(16, 717, 48.7, 97, _ADA, 4),
    "rtx4080super": GpuModel(16, 736, 52.2, 104, _ADA, 4),
    "rtx4090": GpuModel(24, 1008, 82.6, 165, _ADA, 4),
    "rtx5060": GpuModel(8, 448, 19.2, 38, _BLACKWELL, 5, lanes=8),
    "rtx5060ti": GpuModel(8, 448, 23.7, 47, _BLACKWELL, 5, lanes=8),
    "rtx5060ti-16gb": GpuModel(16, 448, 23.7, 47, _BLACKWELL, 5, lanes=8),
    "rtx5070": GpuModel(12, 672, 30.9, 62, _BLACKWELL, 5),
    "rtx5070ti": GpuModel(16, 896, 43.9, 88, _BLACKWELL, 5),
    "rtx5080": GpuModel(16, 960, 56.3, 113, _BLACKWELL, 5),
    "rtx5090": GpuModel(32, 1792, 104.8, 210, _BLACKWELL, 5),
    "rtxpro6000": GpuModel(96, 1792, 125, 500, _BLACKWELL, 5),
}
_UNNAMED = GpuModel(0, 500 / _SHARE_OF_SHEET, 25, 50, _AMPERE, 3)


def gpu_model_named(text: str) -> str | None:
    """Returns the key of a model that is spelt as on its box, as nvidia-smi does, or by its number alone."""
    wanted = re.sub(r"^(nvidia)?(geforce|tesla)?", "", re.sub(r"[\s_-]", "", text.lower()))
    for name, model in GPU_MODELS.items():
        series = name.partition("-")[0]
        spellings = [f"{series}{model.gib}{unit}" for unit in ("g", "gb", "gib")] + [name]
        if any(wanted in (each, re.sub("^[rg]tx", "", each)) for each in spellings):
            return name
    return None


def imagined_gpu(index: int, size: int, name: str = "") -> Gpu:
    model = GPU_MODELS.get(name, _UNNAMED)
    flops, pcie = 1e12 * model.teraflops, model.lanes * _LANE_BYTES_PER_SECOND[model.pcie]
    return Gpu(
        index=index,
        uuid="",
        name=name or "imagined",
        free_bytes=size,
        total_bytes=size,
        context_bytes=_CONTEXT_BYTES,
        memory_bytes_per_second=_SHARE_OF_SHEET * 1e9 * model.gigabytes_per_second,
        pcie_bytes_per_second=pcie,
        staged_bytes_per_second=min(pcie, _STAGED_BYTES_PER_SECOND),
        matmul_flops=1e12 * model.tensor_teraflops,
        dot_ops=flops * (4 if model.capability == _TURING else 2),  # later GPUs doubled float32 alone
        float_flops=flops,
        capability=model.capability,
        tensor_cores=bool(model.tensor_teraflops),
    )
