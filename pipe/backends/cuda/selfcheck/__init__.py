"""The self-check compares the kernels with the torch back end, on the GPU that they will run on."""
