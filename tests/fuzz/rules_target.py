"""An input is a KTransformers rule file, which places a small random model on two GPUs."""

import re
from functools import cache

import yaml

from pipe.models.registry import load_model
from pipe.planning.hardware.devices import Device
from pipe.planning.manual.ktransformers.placement import RulePlacement
from tests.fuzz.mutations import words_in, written
from tests.support.models.llama4 import random_llama4

WORDS = [
    *words_in("planning/manual/ktransformers"),
    "cuda:0",
    "cuda:1",
    "cuda:9",
    r"^model\.layers\.(\d|1[0-6])\.",
    "(.*)*",
]
_SOUND = r"""- match:
    name: "^model$"
  replace:
    class: operators.Model
    kwargs:
      transfer_map:
        1: "cuda:1"
- match:
    name: "^model\\.layers\\..*\\.experts$"
  replace:
    class: operators.Experts
    kwargs: &host {generate_device: cpu, prefill_device: "cuda:0"}
  recursive: False  # a comment
- match:
    name: "^model\\.layers\\.0\\.(?!.*absent).*$"
    class: torch.nn.Linear
  replace:
    class: default
    kwargs:
      <<: *host
      generate_device: "cuda:0"
- match:
    name: "^model\\.layers\\.1\\.|^model\\.norm|^lm_head"
  replace:
    class: default
    kwargs:
      generate_device: "cuda:1"
"""


def seeds(folder, thorough):
    plain = yaml.safe_dump(yaml.safe_load(_SOUND), sort_keys=False)
    pasted = re.sub(r"(?m)^ +", "  ", plain).replace("- match", "\u2022 match").replace("*", "")
    yield from (_SOUND.encode(), _SOUND.replace("\n", "\r\n").encode("utf-16"), plain.encode())
    yield from (f"Why does this fail?\n\n{pasted}Thanks!\n".encode(), f"```yaml\n{_SOUND}```\n".encode())


@cache
def _model(folder):
    return load_model(random_llama4(folder / "model.gguf", layers=2, width=32))


def read(data, folder):
    path = written(folder / "rules.yaml", data)
    RulePlacement(_model(folder), path, [Device("cuda:0"), Device("cuda:1")], [10, 10]).resolve()


def decode(data, folder):
    if data.count(b"*") > 8:
        raise ValueError("its aliases might be without bound")
    return yaml.load(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def encode(tree):
    return yaml.dump(tree, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False).encode()
