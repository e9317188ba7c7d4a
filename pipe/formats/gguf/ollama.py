"""This module translates Ollama's blobs into the names and keys of llama.cpp's converter.

Nothing marks a file as Ollama's, so each rule acts on a spelling that only its files have.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint, Tensor

_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2"}
# Vision, audio, their projectors and the prediction layer, which llama.cpp keeps in files of their own.
_OTHER_PARTS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")

# By architecture: Ollama's name of a layer's tensor, with or without .weight or .bias, and the usual one.
_QWEN35_TENSORS = {"ssm_dt": "ssm_dt.bias"}
_TENSORS = {
    "gptoss": {
        "attn_out": "attn_output",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm": "post_attention_norm",
    },
    "glm4moelite": {"attn_out": "attn_output", "exp_probs_b": "exp_probs_b.bias"},
    "qwen3next": _QWEN35_TENSORS,
    "qwen35": _QWEN35_TENSORS,
    "qwen35moe": _QWEN35_TENSORS,
    "gemma4": {
        "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
        "layer_scalar": "layer_output_scale.weight",
        "attn_post_norm": "post_attention_norm",
        "ffn_pre_norm": "ffn_norm",
        "ffn_pre_norm_2": "pre_ffw_norm_2",
        **{f"ffn_post_norm{number}": f"post_ffw_norm{number}" for number in ("", "_1", "_2")},
    },
}
_LAYER_TENSOR = re.compile(r"(blk\.[0-9]+\.)(.+?)(\.weight|\.bias|)")

# Ollama's key and the usual one, both less the architecture.
_KEYS = {
    "norm_top_k_prob": "expert_weights_norm",
    "attention.chunk_size": "attention.sliding_window",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.global.freq_base": "rope.freq_base",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_EPSILON = "attention.layer_norm_rms_epsilon"
_GEMMA3_1B, _GEMMA3_FROM_4B = 26, (34, 48, 62)  # their numbers of layers


def in_usual_layout(checkpoint: Checkpoint) -> Checkpoint:
    """Returns an Ollama blob's checkpoint in llama.cpp's layout.

    Any other file comes back with the same keys and tensors. The experts are not stacked yet.
    """
    stated = checkpoint.metadata.get("general.architecture")
    if not isinstance(stated, str):
        return checkpoint
    usual, prefix = _ARCHITECTURES.get(stated, stated), f"{stated}."
    metadata, own = {}, {}
    for key, value in checkpoint.metadata.items():
        if key.startswith(prefix):
            own[short := key.removeprefix(prefix)] = value
            key = f"{usual}.{short}"
        metadata[key] = value
    metadata |= {f"{usual}.{key}": value for key, value in _usual_keys(stated, own).items()}
    metadata["general.architecture"] = usual
    return replace(checkpoint, metadata=metadata, tensors=_usual_tensors(stated, checkpoint.tensors))


def _usual_keys(architecture: str, own: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys to add or to replace."""
    keys = {usual: own[theirs] for theirs, usual in _KEYS.items() if theirs in own and usual not in own}
    if architecture == "gptoss":
        keys["rope.scaling.type"] = own.get("rope.scaling.type", "yarn")
    elif architecture == "glm4moelite":
        # Its _mla keys hold the sizes of the latent row, and the plain ones those of a head.
        lengths = ("attention.key_length", "attention.value_length")
        keys |= {f"{length}_mla": own[length] for length in lengths if length in own}
    elif architecture in ("qwen3next", "qwen35", "qwen35moe"):
        heads = own.get("attention.head_count_kv")
        if isinstance(heads, list) and set(map(type, heads)) == {int} and 0 in heads:
            keys["attention.recurrent_layers"] = [not count for count in heads]
            keys["attention.head_count_kv"] = max(heads)
        if own.get("ssm.v_head_reordered") is False:
            keys["ssm.grouped_value_heads"] = True
    elif architecture == "gemma3" and ("rope.local.freq_base" in own or _EPSILON not in own):
        keys = _gemma3_keys(own) | keys
    if own.get("rope.scaling.type") in ("", "default"):
        keys["rope.scaling.type"] = "none"
    return keys


def _gemma3_keys(own: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that Ollama's runner supplies or corrects."""
    known: dict[str, Any] = {_EPSILON: 1e-6, "rope.freq_base": 1e6}
    if own.get("block_count") in _GEMMA3_FROM_4B:
        known["rope.scaling.factor"] = 8.0
    keys = {key: value for key, value in known.items() if key not in own}
    if own.get("block_count") == _GEMMA3_1B:
        keys["final_logit_softcapping"] = 0.0  # the blob states Gemma 2's
    return keys


def _usual_tensors(architecture: str, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renames = _TENSORS.get(architecture, {})
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        if name.startswith(_OTHER_PARTS):
            continue
        if renames and (parts := _LAYER_TENSOR.fullmatch(name)):
            block, stem, suffix = parts.groups()
            if (architecture, stem) == ("gptoss", "ffn_gate_up_exps"):
                raise InputError(
                    f"{tensor.path}: this is Ollama's first layout of gpt-oss, in which the rows of an "
                    "expert's gate and up alternate. `ollama pull` fetches the current one"
                )
            if stem in renames and not (suffix and renames[stem].endswith(suffix)):
                tensor = replace(tensor, name=block + renames[stem] + suffix)
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise InputError(f"{tensor.path}: it holds {tensor.name} twice, once under Ollama's name for it")
    return tensors
