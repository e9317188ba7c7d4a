"""This code runs inside each Ray actor."""
