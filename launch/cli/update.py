"""`--update` fetches the hub's newest copy of each model that a command names, before the command runs."""

from argparse import Namespace

from pipe.errors import InputError
from pipe.formats.locate import DEFAULT_MODEL, Check, update_model
from pipe.formats.sources import HubRepo, parse_source
from pipe.settings.overrides import parse_overrides


def update_models(arguments: Namespace) -> None:
    given = vars(arguments)
    model = given.get("source", given.get("model"))
    if model is None and given.get("plan") is not None:
        raise InputError("a saved plan is for the copy that it was made with: with --update, name the MODEL")
    names = [DEFAULT_MODEL if model is None else model, *filter(None, map(given.get, ("draft", "reference")))]
    if not (on_hub := [name for name in names if isinstance(parse_source(name)[0], HubRepo)]):
        raise InputError(f"--update is for models on the hub, and {names[0]} is on this machine")
    for name in on_hub:
        update_model(name, _check(arguments, is_draft=name != names[0]))


def _check(arguments: Namespace, *, is_draft: bool) -> Check | None:
    """Returns the check that keeps a copy that cannot run from replacing one that can.

    Commands that run nothing take any copy.
    """
    if arguments.command in ("inspect", "tokenize", "convert"):
        return None
    from pipe.planning.runnable import check_runnable  # slow to import

    overrides = parse_overrides(() if is_draft else getattr(arguments, "override_kv", None) or ())
    return lambda header: check_runnable(header.overridden(overrides))
