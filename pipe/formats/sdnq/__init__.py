"""These modules read and write SDNQ checkpoints: safetensors folders of quantized linear layers.

See docs/guide/converting.md.
"""
