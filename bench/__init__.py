"""These benchmarks are not installed. Run them from the checkout, as in `python -m bench.speed --help`."""
