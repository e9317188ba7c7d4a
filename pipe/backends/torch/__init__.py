"""Plain PyTorch on any torch device: the definition of each op, and the oracle for other back ends."""
