"""`python -m bench.gpu FOLDER` checks and measures pipe on the GPUs of this machine. See docs/cuda.md."""
