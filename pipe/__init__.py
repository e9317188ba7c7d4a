"""The library: checkpoints, models, back ends, planner and engine. See docs/architecture.md."""
