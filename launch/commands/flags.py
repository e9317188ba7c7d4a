"""From the flags that commands share to the library's own types."""

from argparse import Namespace

from launch.arguments import SAMPLING_FLAGS
from launch.model import Options, optional_path, optional_size
from pipe.engine.requests import Sampling
from pipe.errors import InputError
from pipe.models.rope import RopeOverrides
from pipe.planning.settings import Settings


def settings_from(arguments: Namespace) -> Settings:
    return Settings(
        devices=arguments.devices,
        threads=None if arguments.threads == -1 else arguments.threads,  # llama.cpp's "you choose"
        context=arguments.ctx_size,
        parallel=None if arguments.parallel == -1 else arguments.parallel,
        micro_batch=arguments.ubatch_size,
        runtime=arguments.runtime,
        backend=arguments.backend,
        rope=RopeOverrides(arguments.rope_freq_base, arguments.rope_freq_scale, arguments.rope_scaling),
        ram=optional_size(arguments.ram, "--ram"),
        experts=arguments.experts,
        expert_cache=optional_size(arguments.expert_cache, "--expert-cache"),
        prefetch=arguments.prefetch,
        profile=optional_path(arguments.profile),
        save_profile=optional_path(arguments.save_profile),
        direct_io=arguments.direct_io,
        check_tensors=arguments.check_tensors,
    )


def options_from(arguments: Namespace) -> Options:
    if arguments.n_predict < 1 and arguments.n_predict != -1:
        raise InputError(f"-n must be at least 1, or -1 for no limit, not {arguments.n_predict}")
    sampling = {name: value for name in SAMPLING_FLAGS if (value := getattr(arguments, name)) is not None}
    Sampling(**sampling)  # refuses a bad value now, not after a download
    return Options(max_tokens=arguments.n_predict, ignore_eos=arguments.ignore_eos, sampling=sampling)
