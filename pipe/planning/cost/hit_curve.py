"""A hit curve gives the share of decoded tokens' expert uses that a share of the experts serves."""

from typing import NamedTuple


class HitCurve(NamedTuple):
    """A curve misses (1 - share) ** exponent of the uses."""

    exponent: float

    def misses(self, share: float) -> float:
        return float((1 - share) ** self.exponent)


# The last two lie at or under what was measured on granite; docs/internals/planner.md has the figures.
# Sparser models are reported to hit more, but that is not measured here, so it is not counted on.
ARBITRARY = HitCurve(1.0)  # a fixed set that was chosen without a profile
PROFILED = HitCurve(1.6)  # a fixed set of a profile's hottest experts
ADAPTIVE = HitCurve(2.1)  # a set that follows the text, in VRAM or in a RAM cache that pages
