"""The search calls choose_devices, choose_sizes, place_layers and build_plan, and then grow_context."""
