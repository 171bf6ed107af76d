"""jaxreg and its peers, side by side on generated data. Run `python -m benchmarks --help`."""
