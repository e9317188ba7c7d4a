"""From the flags that place a model by hand to the library's own type."""

from argparse import Namespace

from launch.frontend.processor import optional_path
from pipe.planning.manual.request import Manual


def manual_from(arguments: Namespace) -> Manual:
    return Manual(
        tensor_split=arguments.tensor_split,
        gpu_layers=arguments.gpu_layers,
        overrides=tuple(arguments.overrides or ()),
        split_mode=arguments.split_mode,
        main_gpu=arguments.main_gpu,
        rules=optional_path(arguments.rules),
        notes=tuple(arguments.notes),
    )
