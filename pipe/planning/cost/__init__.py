"""The cost model predicts the memory and the time that a range of layers takes."""
