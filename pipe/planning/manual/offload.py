"""llama.cpp's -ts, -ngl, -sm and -mg: which layer goes where."""

import re
from collections.abc import Sequence

import numpy as np

from pipe.errors import InputError
from pipe.planning.hardware.devices import MAX_STAGES
from pipe.planning.manual.layers import HOST
from pipe.planning.manual.patterns import quoted
from pipe.planning.manual.request import Manual

MAX_SHARE = 1e30  # float32 holds their sum
_ALL_LAYERS = 1 << 31
_ONLY_ZEROS = "-ts gives every card a share of zero; at least one must be larger"


def read_shares(text: str) -> list[float]:
    entries = [entry for entry in re.split(r"[,/;\s]+", text) if entry]
    try:
        shares = [float(entry) for entry in entries]
    except ValueError:
        shares = []
    if not shares or not all(0 <= share <= MAX_SHARE for share in shares):
        raise InputError(f"-ts {quoted(text)}: write a number from 0 up for each card, as in 18,17")
    if len(shares) > MAX_STAGES:
        raise InputError(f"-ts has {len(shares)} shares; the limit is {MAX_STAGES}")
    if not any(shares):
        raise InputError(_ONLY_ZEROS)
    return shares


def read_gpu_layers(given: str | int | None) -> int | None:
    """None leaves it to the planner."""
    text = str(given).strip().lower()
    if given is None or text in ("auto", "-1"):
        return None
    if text != "all" and not re.fullmatch(r"[+-]?[0-9]{1,10}", text):
        raise InputError(f"-ngl must be a whole number, all or auto, not {quoted(text)}")
    return _ALL_LAYERS if text == "all" or int(text) < 0 else int(text)


def uses_one_card(manual: Manual) -> bool:
    mode = (manual.split_mode or "layer").strip().lower()
    if mode in ("row", "tensor"):
        raise InputError(
            f"-sm {mode} cuts every matrix across the cards, but a stage holds whole layers. "
            "Use -sm layer, which is the default"
        )
    if mode not in ("layer", "none"):
        raise InputError(f"-sm must be layer or none, not {quoted(mode)}")
    return mode == "none"


def spread(blocks: int, gpu_layers: int | None, cards: Sequence[int], shares: Sequence[float]) -> list[int]:
    """The place of each block, then of the output. In float32, so that the borders fall as in llama.cpp."""
    offloaded = min(_ALL_LAYERS if gpu_layers is None else gpu_layers, blocks + 1) if cards else 0
    if not offloaded:
        return [HOST] * (blocks + 1)
    totals = np.cumsum(shares, dtype=np.float32)
    if not totals[-1]:
        raise InputError(_ONLY_ZEROS)
    progress = np.arange(offloaded, dtype=np.float32) / np.float32(offloaded)
    owners = np.searchsorted(totals / totals[-1], progress, side="right")
    return [HOST] * (blocks + 1 - offloaded) + [cards[owner] for owner in owners]
