"""Comparisons with peers. Run from the checkout, as in `python -m bench.speed --help`; not installed."""
