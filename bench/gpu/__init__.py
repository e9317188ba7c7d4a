"""`python -m bench.gpu FOLDER` checks and measures pipe on this machine's GPUs. See docs/guide/gpus.md."""
