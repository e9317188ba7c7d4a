"""Requests, the scheduler, stages and the coordinator that keeps them busy."""
