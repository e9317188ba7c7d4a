"""These modules find, survey and reserve the nodes of a Ray cluster."""
