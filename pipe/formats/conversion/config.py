"""From config.json to the family of its model."""

from pathlib import Path
from typing import Any

from pipe.errors import InputError
from pipe.formats.conversion.families import bailing, deepseek, gemma4, gpt_oss, llama, llama4, qwen, qwen35
from pipe.formats.conversion.families.family import Family
from pipe.formats.io.json_files import Settings, read_json

FAMILIES: tuple[type[Family], ...] = (
    *(llama.Llama, llama.Mistral, llama.Mixtral, llama.Granite, llama.GraniteMoe, llama4.Llama4),
    *(qwen.Qwen2, qwen.Qwen3, qwen.Qwen3Moe, qwen35.Qwen35, qwen35.Qwen35Moe, gpt_oss.GptOss),
    *(deepseek.DeepseekV2, deepseek.DeepseekV3, deepseek.Glm4Moe, deepseek.Glm4MoeLite, bailing.Bailing),
    *(gemma4.Gemma4, gemma4.Gemma4Unified),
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


def _settings(path: Path, values: dict[str, Any]) -> Settings:
    return Settings(path, {"all": values}).section("all")


def _family(config: Settings) -> type[Family]:
    classes, model_type = config.items("architectures"), config.text("model_type", None)
    for family in FAMILIES:
        for name, its_type in family.classes.items():
            if name in classes or (not classes and model_type == its_type):
                return family
    raise InputError(
        f"{config.path}: cannot convert the architecture {classes[0] if classes else model_type!r}; "
        f"supported: {', '.join(name for family in FAMILIES for name in family.classes)}"
    )


def _refuse_quantized(config: Settings, family: type[Family]) -> None:
    quantization = config.section("quantization_config").metadata
    method = quantization.get("quant_method")
    if quantization and method != "sdnq" and (method, family) != ("mxfp4", gpt_oss.GptOss):
        raise InputError(
            f"{config.path}: this checkpoint is already quantized (quantization_config, method {method!r}); "
            "use its BF16 original or a GGUF file"
        )
