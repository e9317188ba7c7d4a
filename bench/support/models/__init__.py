"""These modules write model files with real shapes and random weights."""
