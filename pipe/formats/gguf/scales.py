"""This module knows the scales that a file keeps in tensors of their own, beside the matrices."""

from collections.abc import Iterator, Mapping

from pipe.formats.checkpoint import Tensor

# These say how to round activations and the KV cache to four- or eight-bit floats, which pipe never does.
ROUNDING_SCALES = (".input_scale", ".k_scale", ".v_scale")
SCALES = (".scale", *ROUNDING_SCALES)
USUALLY_SCALED = ("NVFP4", "F8_E4M3")


def remarks_on_scales(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Yields a warning for each type of which some matrices lack their usual scale.

    That cannot be an error: llama.cpp's converter leaves out a scale of 1, and its quantizer writes none.
    """
    for kind in USUALLY_SCALED:
        matrices = (name for name, tensor in tensors.items() if tensor.type.name == kind)
        scales = (name.removesuffix(".weight") + ".scale" for name in matrices)
        if missing := [name for name in scales if name not in tensors]:
            yield (
                f"the file lacks the scales of {len(missing)} {kind} tensor(s), such as {missing[0]}. "
                "They count as 1, as in llama.cpp; if a tool dropped them, the answers will be wrong"
            )
