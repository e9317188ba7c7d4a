"""This module finds the reasoning effort that a chat template knows for the one that a client asks for.

Given any other, one template fails, and another silently takes its highest.
"""

import re

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_QUOTED = re.compile(f"['\"]({'|'.join(_LEVELS)})['\"]")
# For the ends of the scale. The last is taken even if the template does not name it.
_SUBSTITUTES = {"minimal": ("low",), "xhigh": ("max", "high"), "max": ("xhigh", "high")}


def known_effort(effort: str, template: str) -> str:
    """Returns the effort, or the nearest that the template names. Between two, that is the higher."""
    named = set(_QUOTED.findall(template))
    if effort in named or effort not in _LEVELS:
        return effort
    if substitutes := _SUBSTITUTES.get(effort):
        return next((level for level in substitutes if level in named), substitutes[-1])
    place = _LEVELS.index(effort)
    above = [level for level in _LEVELS[place:] if level in named]
    return above[0] if above and named.intersection(_LEVELS[:place]) else effort
