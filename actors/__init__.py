"""Runs a plan's stages as Ray actors. The way in is `actors.caller.runtime.run_on_ray`."""
