"""This package runs a plan's workers as Ray actors. The way in is `actors.caller.runtime.run_on_ray`.

Its folders go by process: `caller`, `supervisor` (with `cluster`) and `worker`.
"""
