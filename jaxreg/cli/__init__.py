"""The command line."""

from jaxreg.cli.app import main

__all__ = ["main"]
