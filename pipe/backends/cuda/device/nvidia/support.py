"""This tells whether the installed software can drive a GPU, and what to install if not."""

from pipe.backends.cuda.device.driver import Identity
from pipe.backends.cuda.device.nvidia.compiler import BINDINGS_MAJOR, compiler_version
from pipe.backends.cuda.device.nvidia.libraries import torch_build
from pipe.backends.cuda.jit.cache import remembered
from pipe.errors import InputError

_DRIVER_RELEASES = {12: 525, 13: 580}  # the first to run each major version of CUDA
_OLDEST_CAPABILITY, _OLDEST_FOR_CUDA_13, _NEWEST_FOR_CUDA_12_6 = (5, 0), (7, 5), (9, 0)


def obstacle(gpu: Identity) -> str:
    """Returns why the GPU cannot be used, or "" if it can."""
    torch, driver_major = torch_build(), gpu.driver_version // 1000
    if gpu.capability < _OLDEST_CAPABILITY:
        return f"no build of torch supports {_label(gpu)}"
    if driver_major < min(_DRIVER_RELEASES):
        return f"its driver runs only CUDA {driver_major}. Install NVIDIA's driver 580 or later"
    installed = f"the installed torch {torch.version}"
    if not torch.cuda:
        return f"{installed} is built without CUDA. Install {_fitting_build(gpu)}"
    if driver_major < torch.cuda_major:
        release = _DRIVER_RELEASES.get(torch.cuda_major)
        driver = f"NVIDIA's driver {release} or later" if release else "a newer driver"
        return (
            f"{installed} needs CUDA {torch.cuda_major}, and the driver runs "
            f"only CUDA {driver_major}. Install {driver}, or {_fitting_build(gpu)}"
        )
    if not runs_on(remembered("torch", torch, _torch_architectures), gpu.capability):
        return f"{installed} does not support {_label(gpu)}. Install {_fitting_build(gpu)}"
    if torch.cuda_major != BINDINGS_MAJOR:  # they pick the NVRTC, and torch brings only its own
        return (
            f"cuda-bindings is for CUDA {BINDINGS_MAJOR}, and torch for CUDA {torch.cuda_major}. "
            f"Run: pip install 'cuda-bindings=={torch.cuda_major}.*'"
        )
    try:
        compiler_version()
    except InputError as error:
        return str(error)
    return ""


def runs_on(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Returns whether code built for these architectures runs on a GPU.

    Machine code (sm_86) runs on later GPUs of its generation; PTX (compute_86) on all later GPUs.
    """
    for name in architectures:
        kind, _, number = name.partition("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return not architectures  # a build that does not say


def _torch_architectures() -> list[str]:
    import torch

    return torch.cuda.get_arch_list()


def _fitting_build(gpu: Identity) -> str:
    if gpu.driver_version >= 13000 and gpu.capability >= _OLDEST_FOR_CUDA_13:
        version = "13.0"
    else:
        version = "12.6" if gpu.capability <= _NEWEST_FOR_CUDA_12_6 else "12.9"
    return f"torch's CUDA {version} build (cu{version.replace('.', '')})"


def _label(gpu: Identity) -> str:
    return "the {} (sm_{}{})".format(gpu.name, *gpu.capability)
