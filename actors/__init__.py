"""Runs a plan's stages as Ray actors. The way in is `actors.pipeline.run_on_ray`."""
