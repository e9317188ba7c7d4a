"""The page at `/` has a chat box, the plan as a picture, and live figures."""
