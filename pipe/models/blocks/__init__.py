"""These are the parts of a layer that several architectures share."""
