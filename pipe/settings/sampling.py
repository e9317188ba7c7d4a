"""These settings say how a token is sampled. Each request has its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pipe.errors import InputError
from pipe.settings.declaration import check_ranges, numbers, setting, whole_numbers

MAX_PENALTY_WINDOW = 8192

_SECTION = "generation"
_RANDOM_SEED = 2**32 - 1  # -1 as llama.cpp stores and reports it
# A field -> its key in a model file, after "general.sampling.".
_FILE_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """These are the sampler's parameters, with llama.cpp's defaults and meanings.

    Each field is also a flag, a key of the server's requests and an option of the Python API.
    """

    temperature: float = setting(
        _SECTION,
        "--temp --temperature X",
        "0 is greedy",
        default=0.8,
        parse=float,
        allowed=numbers(0, 1000),
        env="TEMPERATURE",
    )
    top_k: int = setting(
        _SECTION,
        "--top-k N",
        "keep the N likeliest tokens; 0 is off",
        default=40,
        parse=int,
        allowed=whole_numbers(0, 2**31 - 1),
        env="TOP_K",
    )
    top_p: float = setting(
        _SECTION,
        "--top-p X",
        "keep the likeliest tokens up to this total probability; 1 is off",
        default=0.95,
        parse=float,
        allowed=numbers(0, 1),
        env="TOP_P",
    )
    min_p: float = setting(
        _SECTION,
        "--min-p X",
        "drop tokens below this share of the best one's probability; 0 is off",
        default=0.05,
        parse=float,
        allowed=numbers(0, 1),
        env="MIN_P",
    )
    repeat_penalty: float = setting(
        _SECTION,
        "--repeat-penalty X",
        "1 is off",
        default=1.0,
        parse=float,
        allowed=numbers(0.001, 1000),
        env="REPEAT_PENALTY",
    )
    repeat_last_n: int = setting(
        _SECTION,
        "--repeat-last-n N",
        "how far back the penalties look; -1 is as far as possible",
        default=64,
        parse=int,
        allowed=whole_numbers(0, MAX_PENALTY_WINDOW),
    )
    presence_penalty: float = setting(
        _SECTION,
        "--presence-penalty X",
        "0 is off",
        default=0.0,
        parse=float,
        allowed=numbers(-1000, 1000),
        env="PRESENCE_PENALTY",
    )
    frequency_penalty: float = setting(
        _SECTION,
        "--frequency-penalty X",
        "0 is off",
        default=0.0,
        parse=float,
        allowed=numbers(-1000, 1000),
        env="FREQUENCY_PENALTY",
    )
    seed: int | None = setting(
        _SECTION,
        "-s --seed N",
        "-1, the default, draws one for each answer",
        parse=int,
        allowed=whole_numbers(0, 2**64 - 1),
    )

    def __post_init__(self) -> None:
        # llama.cpp's users write -1 for "off", "all" and "random".
        for name, meaning in (("top_k", 0), ("repeat_last_n", MAX_PENALTY_WINDOW), ("seed", None)):
            if getattr(self, name) == -1:
                object.__setattr__(self, name, meaning)
        if self.seed == _RANDOM_SEED:
            object.__setattr__(self, "seed", None)
        check_ranges(self, from_request=True)

    @property
    def penalizes(self) -> bool:
        neutral = (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) == (1, 0, 0)
        return self.repeat_last_n > 0 and not neutral

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        """Returns a model file's own recommendations, in place of the defaults."""
        keys = {name: f"general.sampling.{key}" for name, key in _FILE_KEYS.items()}
        try:
            return cls(**{name: metadata[key] for name, key in keys.items() if key in metadata})
        except InputError as error:
            raise InputError(f"the model's general.sampling.* metadata is wrong: {error}") from None
