"""One file per architecture, and the blocks that they share."""
