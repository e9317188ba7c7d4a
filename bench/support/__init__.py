"""The benchmarks share these modules with each other and with the tests."""
