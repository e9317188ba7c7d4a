"""This code runs in the caller's process, and never imports Ray when it is imported."""
