"""The warnings and errors that jaxreg issues. Bad arguments raise a plain `ValueError`."""

import contextlib
import contextvars
import sys
import warnings
from collections.abc import Iterator
from types import FrameType


class JaxregWarning(UserWarning):
    """The base of every jaxreg warning."""


class ConvergenceWarning(JaxregWarning):
    """A solver stopped before it met its tolerance."""


class DataWarning(JaxregWarning):
    """The result is valid, but the data are probably not what was meant."""


class FitError(RuntimeError):
    """A fit failed and has no usable result."""


_quiet = contextvars.ContextVar("quiet", default=False)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Make eager fits behave as traced ones do: a status and NaN, with no warning or error."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def is_quiet() -> bool:
    return _quiet.get()


_unfinished = contextvars.ContextVar("unfinished", default=ConvergenceWarning)


@contextlib.contextmanager
def unfinished_fits_warn_with(subclass: type[ConvergenceWarning]) -> Iterator[None]:
    """Issue a subclass in place of `ConvergenceWarning`, such as one that another library knows."""
    token = _unfinished.set(subclass)
    try:
        yield
    finally:
        _unfinished.reset(token)


def warn(message: str, category: type[Warning] = DataWarning) -> None:
    """Issue a warning that points at the first caller outside jaxreg."""
    if is_quiet():
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("jaxreg.", "equinox.")):
        frame, level = frame.f_back, level + 1
    if category is ConvergenceWarning:
        category = _unfinished.get()
    warnings.warn(message, category, stacklevel=level)
