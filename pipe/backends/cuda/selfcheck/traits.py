"""An op's traits are what decides, besides its operands' sizes, which branches of a kernel it takes."""

from collections.abc import Iterator
from enum import Enum

from pipe.program import ops


def traits(holder: object) -> Iterator[str]:
    """Yields the traits in words, for the names of cases and for the key of a remembered pass."""
    for name, part in vars(holder).items():
        if name == "resident":
            yield from ["shared"] if part else []
        elif isinstance(part, Enum):
            yield part.name
        elif part is True:
            yield name
        elif part is None or part is False:
            yield f"no {name}"
        elif name in ("span", "groups", "ratio") or (name in ("step", "first", "dilation") and part > 1):
            yield f"{name} {part}"
        elif isinstance(part, ops.Routing):
            yield from (type(part).__name__, *traits(part))
        elif isinstance(part, ops.Mlp):
            projections = part.gate, part.up, part.down
            biased = any(each.bias for each in projections)
            yield from (part.activation.name, "biases" if biased else "no biases")
            yield from ["scales"] if any(each.scale for each in projections) else []
