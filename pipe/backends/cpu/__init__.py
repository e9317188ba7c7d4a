"""The cpu back end calls C++ kernels that compute straight on the quantized blocks. It needs no torch."""
