"""This package opens model files as checkpoints: metadata plus an index of tensors."""
