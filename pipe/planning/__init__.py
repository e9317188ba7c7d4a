"""From a model, devices and settings to a plan."""
