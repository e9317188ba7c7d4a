"""The planner turns a model, devices and settings into a plan. The way in is `planner.make_plan`."""
