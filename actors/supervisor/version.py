"""This says which versions of Ray pipe runs on. pip is not told, or it would replace a node's own Ray."""

from pipe.errors import InputError

OLDEST, NEWEST_TRIED = (2, 53), (2, 61)
INSTALL = "pip install 'ray[default]=={}.{}.*'".format(*NEWEST_TRIED)


def require_ray() -> None:
    import ray

    if tuple(map(int, ray.__version__.split(".")[:2])) < OLDEST:
        raise InputError(
            "pipe needs Ray {}.{} or later, ".format(*OLDEST)
            + f"and this is {ray.__version__}. Run `{INSTALL}` on every node, or use --runtime local"
        )
