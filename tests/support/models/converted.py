"""The random models of architectures.py as GGUF files, from pipe's converter, without a vocabulary."""

from pipe.formats.conversion.config import read_config
from pipe.formats.conversion.describe import describe_weights
from pipe.formats.conversion.writer import lay_out, write_gguf
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.safetensors import index_safetensors
from tests.support.models.architectures import save_model


def converted(case, path, quant="F32"):
    folder = save_model(case, path.with_suffix(""))
    family, tensors = read_config(folder), index_safetensors(folder)
    metadata = {f"{family.architecture}.{key}": value for key, value in family.keys.items()}
    metadata["general.architecture"] = family.architecture
    write_gguf(path, lay_out(metadata, describe_weights(folder, tensors), tensors, quant), tensors)
    return open_gguf(path)
