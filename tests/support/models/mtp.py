"""Small random models with MTP heads: their files from llama.cpp's converter, and transformers' logits.

A head's layer is a copy of one of the model's. transformers' MtpModel cannot build the heads of GLM-5.3 and
DeepSeek V4, so those are put together from its layers here.
"""

import copy
import json
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer, MtpModel

from pipe.formats.gguf.reader import open_gguf
from tests.support.llama_cpp_converter import convert_all
from tests.support.llama_cpp_source import source_or_skip
from tests.support.models.architectures import random_model, save_model
from tests.support.models.bailing import mtp_weights, random_bailing, write_bailing

_QWENS = ("qwen35", "qwen35moe", "qwen3next", "qwen4exp")
_CONVERTED = (*_QWENS, "glm4moe", "deepseek-v3", "glm5-next", "deepseek4")
MTP_CASES = (*_CONVERTED, "bailingmoe3")
SEPARATE = ("qwen35moe", "qwen4exp", "glm4moe", "deepseek4")  # these have a file of their own


def model_and_head(case):
    """The model's checkpoint, and the path of its head unless it holds that."""
    folder = Path(_files().name)
    return open_gguf(folder / f"{case}.gguf"), str(folder / f"mtp-{case}.gguf") if case in SEPARATE else None


@cache
def _files():
    scratch, jobs = tempfile.TemporaryDirectory(), []
    for case in _CONVERTED:
        folder = save_model(case, Path(scratch.name) / case)
        _add_head(case, folder)
        jobs.append((folder, f"{folder}.gguf", *["--no-mtp"] * (case in SEPARATE)))
        jobs += [(folder, folder.with_name(f"mtp-{case}.gguf"), "--mtp")] * (case in SEPARATE)
    convert_all(source_or_skip(), jobs)
    write_bailing(Path(scratch.name) / "bailingmoe3.gguf", _model("bailingmoe3"))
    return scratch


@cache
def _model(case):
    return (
        random_bailing(num_hidden_layers=3, num_mtp_layers=1) if case == "bailingmoe3" else random_model(case)
    )


def _weights(case):
    width = _model(case).config.get_text_config().hidden_size
    return mtp_weights(width, 4 * width if case == "qwen4exp" else None)


def _add_head(case, folder):
    tensors, own = load_file(folder / "model.safetensors"), _weights(case)
    config = json.loads((folder / "config.json").read_text())
    halves = [half.contiguous() for half in own["eh_proj"].chunk(2, dim=1)]

    def copied(source, target, wanted=lambda name: True):
        return {
            target + name[len(source) :]: tensor.clone()
            for name, tensor in tensors.items()
            if name.startswith(source) and wanted(name)
        }

    named = {
        "eh_proj": own["eh_proj"],
        "enorm": own["enorm"],
        "hnorm": own["hnorm"],
        "shared_head.norm": own["norm"],
    }
    if case in _QWENS:
        prefix, named = "mtp.", {"pre_fc_norm_embedding": own["enorm"], "pre_fc_norm_hidden": own["hnorm"]}
        named |= (
            {"fc_embedding": halves[0], "fc_hidden": halves[1]}
            if case == "qwen4exp"
            else {"fc": own["eh_proj"], "norm": own["norm"]}
        )
        del tensors["mtp.fc.weight"]
        tensors |= {
            name: -tensor
            for name, tensor in copied("model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.").items()
        }
    elif case == "deepseek4":
        prefix, named = (
            "mtp.0.",
            {"e_proj": halves[0], "h_proj": halves[1]}
            | {key: own[key] for key in ("enorm", "hnorm", "norm")},
        )
        tensors |= copied("layers.0.", prefix, lambda name: ".ffn." not in name) | copied(
            "layers.2.ffn.", "mtp.0.ffn."
        )
        tensors |= {name: -tensor for name, tensor in copied("hc_head_", "mtp.0.hc_head_").items()}
        config |= {"num_nextn_predict_layers": 1, "compress_ratios": [*config["compress_ratios"], 0]}
    elif case == "glm5-next":
        prefix = "model.language_model.layers.3."
        tensors |= copied("model.language_model.layers.1.", prefix, lambda name: ".hc_" not in name)
        config["text_config"]["num_nextn_predict_layers"] = 1
    else:
        prefix = "model.layers.3."
    if case == "deepseek-v3":  # the converter keeps this architecture's head only under GLM-4.7-Flash's name
        config["architectures"] = ["Glm4MoeLiteForCausalLM"]
    tensors |= {f"{prefix}{name}.weight": tensor for name, tensor in named.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def expected_head_logits(case, tokens, drafts):
    """What the head predicts after the tokens, and then after each of its own `drafts`."""
    model, step = _model(case), _head(case)
    decoder, seen = model.get_decoder(), []
    hook = decoder.layers[-1].register_forward_hook(lambda _, inputs, output: seen.append(output))
    normed = decoder(torch.tensor([tokens]), use_cache=False).last_hidden_state
    hook.remove()
    hidden = seen[0] if case in ("qwen4exp", "deepseek4") else normed
    hidden, logits = torch.cat([torch.zeros_like(hidden[:, :1]), hidden[:, :-1]], dim=1), []
    for count in range(len(drafts) + 1):
        own, last = step(torch.tensor([tokens + drafts[:count]]), hidden)
        hidden = torch.cat([hidden, own[:, -1:]], dim=1)
        logits.append(model.lm_head(last[0, -1]).numpy())
    return logits


@cache
@torch.no_grad()
def _head(case):
    """A function of tokens and hidden states. It gives the head's own, and the output matrix's input."""
    model, own = copy.deepcopy(_model(case)), _weights(case)
    if case in ("glm5-next", "deepseek4"):
        return _assembled(case, model, own)
    config, decoder = model.config, model.get_decoder()
    source = config.layer_types.index("full_attention") if case == "bailingmoe3" else 1
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    config.mtp_layer_types = getattr(config, "layer_types", [None] * 2)[source : source + 1]
    decoder.layers.append(decoder.layers[source])  # the last one gives the head its classes
    head, seen = MtpModel(model, 1).eval(), []
    (layer,) = head.layers
    layer.mtp_block.load_state_dict(decoder.layers[source].state_dict())
    layer.enorm.weight.copy_(own["enorm"])
    layer.hnorm.weight.copy_(own["hnorm"])
    if case == "qwen4exp":
        layer.e_proj.weight[...], layer.h_proj.weight[...] = own["eh_proj"].chunk(2, dim=1)
        layer.hyper_connection_mixer.load_state_dict(
            {name: -each for name, each in decoder.hyper_connection_mixer.state_dict().items()}
        )
        layer.mtp_block.register_forward_hook(lambda _, inputs, output: seen.append(output))
    else:
        layer.eh_proj.weight[...], layer.post_norm.weight[...] = own["eh_proj"], own["norm"]

    def step(tokens, hidden):
        last = head.forward_layer(0, hidden, torch.arange(tokens.shape[1])[None], None, input_ids=tokens)
        return seen.pop() if seen else last, last

    return step


def _assembled(case, model, own):
    """The decoder runs its one remaining layer on the projected rows, and so makes the masks and angles."""
    decoder, given = model.get_decoder(), {}
    block = decoder.layers[0 if case == "deepseek4" else 1]
    front = MtpLayer(
        decoder.config, lambda *_: torch.nn.Identity(), type(decoder.norm), 0, use_post_norm=False
    )
    for name in ("enorm", "hnorm", "eh_proj"):
        getattr(front, name).weight.copy_(own[name])
    decoder.norm.weight.copy_(own["norm"])
    if case == "deepseek4":
        block.mlp = decoder.layers[2].mlp
        decoder.hc_head.load_state_dict({name: -each for name, each in decoder.hc_head.state_dict().items()})
    else:
        block.attn_hc, block.ffn_hc = _PlainResidual(), _PlainResidual()
        decoder.config.layer_types, decoder.config.indexer_types = decoder.config.layer_types[1:], ["full"]
    decoder.layers = torch.nn.ModuleList([block])
    block.register_forward_pre_hook(lambda _, inputs: (given["input"], *inputs[1:]))
    block.register_forward_hook(lambda _, inputs, output: given.update(output=output))

    def step(tokens, hidden):
        streams = hidden if case == "deepseek4" else hidden[:, :, None]
        embedded = front.enorm(decoder.embed_tokens(tokens))[:, :, None].expand_as(streams)
        given["input"] = front.eh_proj(torch.cat([embedded, front.hnorm(streams)], dim=-1))
        last = decoder(tokens, use_cache=False).last_hidden_state
        return given["output"] if case == "deepseek4" else last, last

    return step


class _PlainResidual(torch.nn.Module):
    """Hyper-connections of one stream, with all weights 1."""

    def forward(self, streams):
        return torch.ones(streams.shape[:3]), torch.ones(*streams.shape[:3], 1), streams[:, :, 0]
