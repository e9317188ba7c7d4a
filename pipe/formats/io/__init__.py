"""These modules read and write files, whatever their format."""
