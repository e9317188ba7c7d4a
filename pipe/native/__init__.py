"""The C++ extension: CPU kernels, their thread pool, and the executor of segments."""
