"""This library holds the model formats, back ends, planner and engine. See docs/architecture.md."""
