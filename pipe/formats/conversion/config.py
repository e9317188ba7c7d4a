"""This module reads config.json and finds its model's family."""

from pathlib import Path
from typing import Any

from pipe.errors import InputError
from pipe.formats.conversion.families import bailing, deepseek, gemma4, gpt_oss, llama, llama4, qwen, qwen35
from pipe.formats.conversion.families.family import Family
from pipe.formats.io.json_files import JsonSettings, read_json

FAMILIES: tuple[type[Family], ...] = (
    llama.LlamaFamily,
    llama.MistralFamily,
    llama.MixtralFamily,
    llama.GraniteFamily,
    llama.GraniteMoeFamily,
    llama4.Llama4Family,
    qwen.Qwen2Family,
    qwen.Qwen3Family,
    qwen.Qwen3MoeFamily,
    qwen35.Qwen35Family,
    qwen35.Qwen35MoeFamily,
    gpt_oss.GptOssFamily,
    deepseek.DeepseekV2Family,
    deepseek.DeepseekV3Family,
    deepseek.Glm4MoeFamily,
    deepseek.Glm4MoeLiteFamily,
    bailing.BailingFamily,
    gemma4.Gemma4Family,
    gemma4.Gemma4UnifiedFamily,
)


def read_config(folder: Path) -> Family:
    path = folder / "config.json"
    written = read_json(path)
    outer = _settings(path, written)
    family = _family(outer)
    text = written["text_config"] if outer.section("text_config").metadata else {}
    values = written | text
    # A multimodal model states these two for the whole.
    values |= {
        key: written[key] for key in ("quantization_config", "tie_word_embeddings") if written.get(key)
    }
    spelled = {usual: values[other] for other, usual in family.aliases.items() if other in values}
    # Defaults fill only absent keys: an explicit null, as in "sliding_window": null, switches a feature off.
    config = _settings(path, family.defaults | spelled | values)
    _refuse_quantized(config, family)
    return family(config)


def _settings(path: Path, values: dict[str, Any]) -> JsonSettings:
    return JsonSettings(path, {"all": values}).section("all")


def _family(config: JsonSettings) -> type[Family]:
    classes, model_type = config.items("architectures"), config.text("model_type", None)
    for family in FAMILIES:
        for name, its_type in family.classes.items():
            if name in classes or (not classes and model_type == its_type):
                return family
    raise InputError(
        f"{config.path}: cannot convert the architecture {classes[0] if classes else model_type!r}; "
        f"supported: {', '.join(name for family in FAMILIES for name in family.classes)}"
    )


def _refuse_quantized(config: JsonSettings, family: type[Family]) -> None:
    quantization = config.section("quantization_config").metadata
    method = quantization.get("quant_method")
    if quantization and method != "sdnq" and (method, family) != ("mxfp4", gpt_oss.GptOssFamily):
        raise InputError(
            f"{config.path}: this checkpoint is already quantized (quantization_config, method {method!r}); "
            "use its BF16 original or a GGUF file"
        )
