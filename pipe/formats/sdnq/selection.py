"""This module decides which tensors of a checkpoint to quantize.

sdnq's loader builds the model and expects codes in every linear layer that the config does not list. A file
does not say what is a linear layer, so this goes by names, and what is in doubt stays as it is and is listed.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from pipe.formats.checkpoint import Tensor
from pipe.formats.io.json_files import JsonSettings
from pipe.formats.sdnq.config import SdnqConfig
from pipe.formats.sdnq.grids import FLOATS
from pipe.formats.sdnq.packing import pack_size
from pipe.formats.sdnq.quantize import QuantizeJob

_SKIPS_SMALL_LAYERS = (0, 3, 0)
_TOKEN_TABLES = ("embed_tokens", "word_embeddings", "tok_embeddings", "wte", "embed_in")
_MAYBE_TABLE = re.compile(r".*(emb(ed(ding|der)?s?)?|embed_.*|_table|_bias|norm[0-9]*)|wpe|shared")
_ROUTER = re.compile(r"(^|\.)((mlp|moe|block_sparse_moe|feed_forward|ffn)\.gate|router(\.layer)?)\.weight")
_EXPERT = re.compile(r"(^|\.)experts\.[0-9]+\.")
_HEADS = ("lm_head", "embed_out")
# These keep their matrices transposed, in a layer type of their own.
_WITHOUT_LINEARS = ("gpt2", "openai-gpt", "imagegpt")


class Selection:
    """A selection applies sdnq's rules for which tensors are quantized."""

    def __init__(self, config: SdnqConfig, model: JsonSettings, tensors: Mapping[str, Tensor]) -> None:
        self._config, self._model, own = config, model, config.settings
        small = config.version >= _SKIPS_SMALL_LAYERS
        self._fewest_values = own.integer("minimum_allowed_numel", 16384 * small)
        self._fewest_columns = own.integer("minimum_allowed_channel_size", 32 * small)
        self._skips_outer_layers = own.flag("add_skip_keys", True)
        has_head = any(_module(name) in _HEADS for name in tensors)
        parts = (model, model.section("text_config"))
        self.tied = not has_head or any(part.flag("tie_word_embeddings", False) for part in parts)
        self._quantizes_tables = own.flag("quant_embedding", False) and not self.tied
        # A layer whose bias has a weight of its own looks both up in tables.
        self._lookups = tuple(
            name.removesuffix("bias.weight") for name in tensors if name.endswith(".bias.weight")
        )
        self.jobs = {name: job for name, tensor in tensors.items() if (job := self._job(tensor))}
        left = [name for name in tensors if name.endswith(".weight") and name not in self.jobs]
        # A tied head is a linear layer that no file holds.
        left += ["lm_head.weight"] * (not has_head and "architectures" in model.metadata)
        self.unlisted = [name for name in left if name not in config.not_converted]
        # transformers renames the paths of some families as it loads them, but seldom their last parts.
        kinds = {_module(name) for name in self.unlisted if name in tensors and len(tensors[name].shape) == 2}
        self.unlisted += sorted(kinds - {"", *(part for name in self.jobs for part in name.split("."))})
        self.leaves_experts = any(_EXPERT.search(name) for name in self.unlisted)

    def _job(self, tensor: Tensor) -> QuantizeJob | None:
        name, embedding = tensor.name, _module(tensor.name) in _TOKEN_TABLES
        if not name.endswith(".weight") or len(tensor.shape) != 2 or tensor.type.name not in FLOATS:
            return None
        rows, columns = tensor.shape
        if rows * columns < max(self._fewest_values, 1) or columns < self._fewest_columns:
            return None
        if name in self._config.not_converted:
            return None
        if not (self._quantizes_tables if embedding else self._is_wanted_linear(name)):
            return None
        recipe = self._config.recipe(name)
        if rows * columns % pack_size(recipe.bits)[0]:
            return None
        return QuantizeJob(tensor, replace(recipe, use_matmul=False) if embedding else recipe, embedding)

    def _is_wanted_linear(self, name: str) -> bool:
        if _module(name) in _HEADS:
            return not (self.tied or self._skips_outer_layers)
        if self._config.singles_out(name) and _EXPERT.search(name):
            return True
        # transformers holds routers and routed experts as bare parameters, where sdnq cannot load codes.
        if _MAYBE_TABLE.fullmatch(_module(name)) or _ROUTER.search(name) or _EXPERT.search(name):
            return False
        if name.startswith(self._lookups) or self._model.text("model_type", "") in _WITHOUT_LINEARS:
            return False
        return not self._skips_outer_layers or any(part.isdigit() for part in name.split("."))


def _module(name: str) -> str:
    """Returns the last component of the layer's name that is no index."""
    return next((part for part in reversed(name.split(".")[:-1]) if not part.isdigit()), "")
