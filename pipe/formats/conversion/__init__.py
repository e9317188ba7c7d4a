"""The parts of `pipe.formats.convert`."""
