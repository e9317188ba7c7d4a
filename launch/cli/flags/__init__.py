"""These modules define the flags, by area. They import nothing slow; the library checks the values."""
