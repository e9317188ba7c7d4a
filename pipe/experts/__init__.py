"""This package serves offloaded experts: the expert cache, VRAM policy, mailboxes and profiles."""
