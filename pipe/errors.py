"""These are the two kinds of failure that users see."""


class InputError(ValueError):
    """A file, flag or request is at fault. The message names the cause; the command exits 2."""


class PipelineError(RuntimeError):
    """A running pipeline failed, as when a stage dies. The command exits 1."""
