"""This package holds the `pipe` command, its HTTP server, and `start()` for Python (docs/python.md)."""

from typing import TYPE_CHECKING

from launch.platforms import require_linux
from pipe.errors import InputError, PipelineError

__all__ = ["Answer", "InputError", "Manual", "Pipeline", "PipelineError", "start"]

if TYPE_CHECKING:
    from launch.api import Answer, Pipeline, start
    from pipe.settings.manual import Manual
else:

    def __getattr__(name: str) -> object:
        """Imports the engine on first use, which keeps `pipe --help` quick."""
        if name not in __all__:
            raise AttributeError(f"module 'launch' has no attribute {name!r}")
        require_linux()
        from launch import api

        return getattr(api, name)
