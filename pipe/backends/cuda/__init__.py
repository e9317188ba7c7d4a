"""The cuda back end computes straight on the quantized blocks, with kernels compiled at first use."""
