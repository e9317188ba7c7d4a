"""Checkpoints: metadata plus an index of tensors."""
