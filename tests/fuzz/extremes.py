"""Each key that a model asks for, and each tensor's shape, at its extremes: python -m tests.fuzz.extremes.

Random mutations rarely hit one key with one value, so this tries them all, on every architecture.
"""

import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipe.errors import InputError
from pipe.formats.gguf.reader import open_gguf
from pipe.progress import progress
from tests.fuzz import gguf_target
from tests.fuzz.mutations import written

VALUES = [0, 1, 2, 1 << 24, 1 << 62, -1, 5e-324, 1.7e308, "", True, [], [0] * 64, [1 << 24] * 64, [[1]] * 64]
SHAPES = [(), (0,), (1 << 24, 0)]


class _Watched(dict):
    def __init__(self, values):
        super().__init__(values)
        self.asked = set(values)

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)


def variants(checkpoint):
    """Each with what was changed."""
    gguf_target.load_with_head(replace(checkpoint, metadata=(watched := _Watched(checkpoint.metadata))))
    for key in sorted(key for key in watched.asked if key.startswith(checkpoint.architecture)):
        for value in VALUES:
            yield f"{key} = {value!r:.20}", replace(checkpoint, metadata=checkpoint.metadata | {key: value})
    for name, tensor in checkpoint.tensors.items():
        for shape in (
            SHAPES if name.startswith("blk.0.") or ".nextn." in name or not name.startswith("blk.") else ()
        ):
            changed = checkpoint.tensors | {name: replace(tensor, shape=shape)}
            yield f"{name} {shape}", replace(checkpoint, tensors=changed)


def faults(checkpoint, most_seconds=0.5):
    for change, variant in variants(checkpoint):
        start = time.process_time()
        try:
            with suppress(InputError):
                gguf_target.load_with_head(variant)
        except Exception as error:
            yield f"{change}: {error!r} at {traceback.extract_tb(error.__traceback__)[-1]}"
        if (seconds := time.process_time() - start) > most_seconds:
            yield f"{change}: {seconds:.1f} s"


def main():
    found = 0
    with tempfile.TemporaryDirectory() as name:
        seeds = list(gguf_target.seeds(folder := Path(name), thorough=True))
        with progress("trying extremes", len(seeds)) as advance:
            for seed in seeds:
                for fault in faults(open_gguf(written(folder / "seed.gguf", seed + bytes(1 << 23)))):
                    print(fault, flush=True)
                    found += 1
                advance(1)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
