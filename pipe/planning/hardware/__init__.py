"""These modules describe the hosts and devices that a plan is for."""
