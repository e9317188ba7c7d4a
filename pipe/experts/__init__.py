"""The SSD expert cache: its page map, its arena, profiles, and the choice to prefetch."""
