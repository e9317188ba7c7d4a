"""The protocol is what the coordinator and the workers tell each other, and how large that can be."""
