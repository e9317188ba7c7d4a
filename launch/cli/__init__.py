"""This is the `pipe` command."""
