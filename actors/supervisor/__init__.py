"""This code runs in the process that calls ray.init(), and in the reaper above it."""
