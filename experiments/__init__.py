"""Seeded studies on the public API. Run `python -m experiments --help`."""
