"""This module finds the model for a checkpoint's architecture."""

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.gguf.scales import ROUNDING_SCALES
from pipe.models.bailingmoe3 import BailingMoe3
from pipe.models.deepseek2 import DeepSeek2
from pipe.models.deepseek4 import DeepSeek4
from pipe.models.gemma3 import Gemma3
from pipe.models.gemma4 import Gemma4
from pipe.models.glm4moe import Glm4Moe
from pipe.models.glm5_next import Glm5Next
from pipe.models.gpt_oss import GptOss
from pipe.models.granite import Granite
from pipe.models.llama import Llama
from pipe.models.llama4 import Llama4
from pipe.models.minimax_m2 import MiniMaxM2
from pipe.models.mistral3 import Mistral3
from pipe.models.model import Model
from pipe.models.mtp import is_mtp_file
from pipe.models.qwen import Qwen2, Qwen3, Qwen3Moe
from pipe.models.qwen3next import Qwen3Next
from pipe.models.qwen4exp import Qwen4Exp
from pipe.models.qwen35 import Qwen35
from pipe.settings.rope import RopeOverrides

ARCHITECTURES: dict[str, type[Model]] = {
    "llama": Llama,
    "llama4": Llama4,
    "mistral3": Mistral3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
    "qwen3vl": Qwen3,
    "qwen3vlmoe": Qwen3Moe,
    "qwen3next": Qwen3Next,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
    "qwen4exp": Qwen4Exp,
    "gpt-oss": GptOss,
    "deepseek2": DeepSeek2,
    "deepseek4": DeepSeek4,
    "glm4moe": Glm4Moe,
    "glm5-next": Glm5Next,
    "minimax-m2": MiniMaxM2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "granite": Granite,
    "granitemoe": Granite,
    "bailingmoe3": BailingMoe3,
}


def load_model(checkpoint: Checkpoint, rope: RopeOverrides | None = None) -> Model:
    """Returns a checkpoint's model, and reads no weights.

    It refuses a file that the architecture does not account for, tensor by tensor.
    """
    if checkpoint.architecture not in ARCHITECTURES:
        raise InputError(
            f"{checkpoint.path} has the unsupported architecture {checkpoint.architecture!r}. "
            f"Supported: {', '.join(ARCHITECTURES)}"
        )
    if is_mtp_file(checkpoint):
        raise InputError(f"{checkpoint.path} is only an MTP head. Name its model, and this file with --draft")
    model = ARCHITECTURES[checkpoint.architecture](checkpoint, rope or RopeOverrides())
    used = {tensor.name for tensor in model.record(range(model.layer_count)).tensors_and_tables}
    # Skipping a tensor would give wrong text without a word.
    others = (name for name in checkpoint.tensors if name not in used and not name.endswith(ROUNDING_SCALES))
    if unused := [name for name in others if not model.skips(name)]:
        raise InputError(
            f"{checkpoint.path} holds {len(unused)} tensor(s) that the architecture "
            f"{checkpoint.architecture!r} has no use for, such as {unused[0]!r}"
        )
    return model
