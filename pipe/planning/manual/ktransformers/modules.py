"""This lists the PyTorch modules that a GGUF model stands for, since rules name those and not tensors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipe.formats.checkpoint import Tensor
from pipe.models.model import Model
from pipe.planning.manual.layers import is_routed, tensors_by_layer

# How the class of each kind of module is named, less its package. {} is the model's family.
_CLASSES = {
    "root": "{}ForCausalLM",
    "model": "{}Model",
    "list": "ModuleList",
    "layer": "{}DecoderLayer",
    "embedding": "Embedding",
    "linear": "Linear",
    "gate": "{}Gate|MoEGate",
    "norm": "{}RMSNorm",
    "weightless norm": "{}L2Norm",
    "rotary": r"{}\w*RotaryEmbedding",
    "attention": r"{}\w*Attention2?",
    "mlp": "{}MLP",
    "moe": "{}(Sparse)?Moe(Block)?",
    "experts": "{}Experts|ModuleList",
}
_FAMILIES = {
    "llama": "Llama|Mistral|Mixtral",
    "llama4": "Llama4(Text)?",
    "bailingmoe3": r"BailingMoe(V\d)?",
    "deepseek2": r"DeepseekV\d",
    "deepseek4": "DeepseekV4",
    "glm5-next": "Glm5Next(Text)?",
    "qwen4exp": "Qwen4Exp(Text)?",
    "mistral3": "Mistral3?|Ministral3",
    "qwen3vl": "Qwen3VL(Text)?",
    "qwen3vlmoe": "Qwen3VLMoe(Text)?",
    "gemma3": "Gemma3(Text)?",
    "gemma4": "Gemma4(Text)?",
}
_CLASS_OF_THEIR_OWN_ROUTERS = ("deepseek2", "deepseek4", "bailingmoe3", "glm4moe", "glm5-next")
# Tensors whose modules go by other names. Any other keeps its own name, within the attention or the MLP.
_NAMES = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_output": "o_proj",
    "attn_q_norm": "q_norm",
    "attn_k_norm": "k_norm",
    "attn_q_a": "q_a_proj",
    "attn_q_a_norm": "q_a_layernorm",
    "attn_q_b": "q_b_proj",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa",
    "attn_kv_a_norm": "kv_a_layernorm",
    "attn_kv_b": "kv_b_proj",
    "attn_k_b": "kv_b_proj",
    "attn_v_b": "kv_b_proj",
    "ffn_gate": "gate_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
    "ffn_gate_inp_shexp": "shared_expert_gate",
}
_LAYER_NORMS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
}


@dataclass(frozen=True)
class Module:
    """A module is a part of the model under its name in transformers. Its kind is a key of _CLASSES."""

    name: str
    kind: str
    layer: int | None = None
    nbytes: int = 0  # of its own weights, without its children's


def modules_of(model: Model) -> list[Module]:
    """Returns the model's modules, with parents before their children."""
    tensors = model.checkpoint.tensors
    table = tensors["token_embd.weight"]
    modules = [
        Module("", "root"),
        Module("model", "model"),
        Module("model.embed_tokens", "embedding", nbytes=table.nbytes),
        Module("model.rotary_emb", "rotary"),
        Module("model.layers", "list"),
    ]
    for layer, own in enumerate(tensors_by_layer(model)):
        modules += _layer_modules(model.checkpoint.architecture, layer, own)
    head = Module("lm_head", "linear", nbytes=tensors.get("output.weight", table).nbytes)
    if norm := tensors.get("output_norm.weight"):
        modules.append(Module("model.norm", "norm", nbytes=norm.nbytes))
    return [*modules, head]


def kinds_of_class(dotted_path: str, architecture: str) -> set[str]:
    name = dotted_path.strip().rpartition(".")[2][:100]
    if name == "Module":
        return set(_CLASSES)
    family = f"(?:{_FAMILIES.get(architecture, '_?'.join(filter(str.isalnum, architecture)))})"
    return {kind for kind, form in _CLASSES.items() if re.fullmatch(form.format(family), name, re.IGNORECASE)}


def _layer_modules(architecture: str, layer: int, tensors: Sequence[Tensor]) -> Iterator[Module]:
    routed = any(map(is_routed, tensors))
    mlp, router, shared = "mlp", "gate", "shared_experts"
    if architecture == "llama4":
        mlp, router, shared = "feed_forward", "router", "shared_expert"
    elif routed and architecture in ("llama", "granitemoe", "minimax-m2"):
        mlp = "block_sparse_moe"
    elif architecture == "gpt-oss":
        router = "router"
    elif architecture in ("qwen35moe", "qwen3next", "qwen4exp"):
        shared = "shared_expert"
    kinds = {"self_attn": "attention", "self_attn.rotary_emb": "rotary", mlp: "moe" if routed else "mlp"}
    if architecture == "llama4":
        kinds["self_attn.qk_norm"] = "weightless norm"
    sizes: dict[str, int] = {}
    for tensor in tensors:
        stem = tensor.name.split(".")[2]
        kind = "norm" if stem.endswith("norm") else "linear"
        if stem in _LAYER_NORMS:
            name = _LAYER_NORMS[stem]
        elif is_routed(tensor):
            name, kind = f"{mlp}.experts", "experts"
        elif stem in ("ffn_gate_inp", "exp_probs_b", "ffn_gate_tid2eid"):
            name, kind = f"{mlp}.{router}", "gate" if architecture in _CLASS_OF_THEIR_OWN_ROUTERS else kind
        elif stem in ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"):
            kinds[f"{mlp}.{shared}"] = "mlp"
            name = f"{mlp}.{shared}.{_NAMES[stem.removesuffix('_shexp')]}"
        else:
            name = f"{mlp if stem.startswith('ffn_') else 'self_attn'}.{_NAMES.get(stem, stem)}"
        kinds[name], sizes[name] = kind, sizes.get(name, 0) + tensor.nbytes
    yield Module(f"model.layers.{layer}", "layer", layer)
    for name in sorted(kinds):
        yield Module(f"model.layers.{layer}.{name}", kinds[name], layer, sizes.get(name, 0))
