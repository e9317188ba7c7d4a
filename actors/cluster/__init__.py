"""These modules find, survey and reserve the nodes of a Ray cluster.

All but `address` and `shipped_site` run in the supervisor's process.
"""
