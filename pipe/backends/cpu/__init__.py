"""C++ kernels that compute straight on the quantized blocks. Needs no torch."""
