"""The flags, by area. Imports nothing slow; the library checks the values."""
