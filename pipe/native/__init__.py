"""The C++ extension holds the CPU kernels, their thread pool, and the executor of segments."""
