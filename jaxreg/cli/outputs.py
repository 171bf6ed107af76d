"""Checks on the files that a command will write, made before its work starts."""

import contextlib
import os
import stat
import sys
from pathlib import Path
from typing import TextIO

from jaxreg.io.sources import located
from jaxreg.runtime.atomic import File, check_writable, expanded, is_stream


def check_output(output: Path, *inputs: File) -> None:
    """Refuse an output that is one of the inputs, under any name, or that cannot be written."""
    target = Path(os.path.realpath(expanded(output)))
    if target.is_dir():
        raise ValueError(f"The output {output} is a folder.")
    if not target.parent.is_dir():
        raise ValueError(f"The output {output} is in a folder that does not exist.")
    if any(_same_file(target, located(source)) for source in inputs):
        raise ValueError(f"The output {output} is also an input. Choose another name.")
    try:
        check_writable(output)
    except OSError as error:
        raise ValueError(f"The output {output} cannot be written: {error.strerror}.") from None


def check_checkpoint(checkpoint: Path, output: Path, *inputs: File) -> None:
    """As `check_output`, for a file that is written many times and read back."""
    check_output(checkpoint, *inputs)
    check_apart(checkpoint, output, "The checkpoint and the output")
    ours = expanded(checkpoint)
    if is_stream(ours) or (ours.exists() and not ours.is_file()):
        raise ValueError(f"The checkpoint {checkpoint} must be a file, not a stream or a device.")


def check_apart(first: Path, second: Path, both: str) -> None:
    """Refuse two outputs that are one file."""
    ours, other = expanded(first), expanded(second)
    if os.path.realpath(ours) == os.path.realpath(other) or _same_file(ours, other):
        raise ValueError(f"{both} must be different files.")


def check_stdout(*inputs: File) -> None:
    """Refuse to print results into an input, as `>> data.csv` would."""
    for source in inputs:
        if _is_stdout(located(source)) and located(source).is_file():
            raise ValueError(f"The output is redirected to the input {source}. Choose another.")


def stream_beside(output: Path) -> TextIO:
    """Where to print so as not to mix with `output`: stdout, unless that is the output."""
    return sys.stderr if _is_stdout(expanded(output)) else sys.stdout


def _same_file(first: Path, second: Path) -> bool:
    """Whether two names lead to one regular file. A terminal may well be input and output."""
    with contextlib.suppress(OSError):
        return stat.S_ISREG(first.stat().st_mode) and first.samefile(second)
    return False


def _is_stdout(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    return False
