"""From the placement flags to the library's own types."""

from argparse import Namespace

from launch.cli.commands.manual import manual_from
from launch.settings import Keywords, build_settings
from pipe.settings import Settings

_FLAG_NAMES = {"context": "ctx_size", "micro_batch": "ubatch_size", "batch": "batch_size"}


def settings_from(arguments: Namespace) -> Settings:
    names = Keywords.__annotations__.keys() - {"manual"}
    given = {name: getattr(arguments, _FLAG_NAMES.get(name, name)) for name in names}
    return build_settings(**given, manual=manual_from(arguments))
