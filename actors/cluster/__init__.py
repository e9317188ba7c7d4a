"""These modules find, survey and reserve the nodes of a Ray cluster.

All but `address` run in the supervisor's process.
"""
