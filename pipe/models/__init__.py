"""This package has one file per architecture, and the blocks that they share."""
