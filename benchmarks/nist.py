"""The digits that `LinearRegression` gets right on NIST's linear least-squares reference files.

Run `python -m benchmarks.nist FOLDER`, where the folder holds Norris.dat and the others.
"""

import argparse
from pathlib import Path

import jax
import numpy as np

import jaxreg

HEADER_LINES = 60


def digits(values: np.ndarray, certified: np.ndarray) -> float:
    """The fewest correct digits, up to 15. Beside a certified 0, the error is absolute."""
    error = np.abs(values - certified) / np.where(certified == 0, 1, np.abs(certified))
    return float(-np.log10(max(error.max(), 1e-15)))


def check(path: Path) -> tuple[float, float]:
    """The digits of the coefficients, and those of their standard errors."""
    lines = path.read_text().splitlines()
    header = [line.split() for line in lines[:HEADER_LINES]]
    terms = {w[0]: w[1:] for w in header if len(w) == 3 and w[0][0] == "B" and w[0][1:].isdigit()}
    coef, std_error = np.array(list(terms.values()), float).T
    table, intercept = np.loadtxt(lines[HEADER_LINES:]), "B0" in terms
    y, X = table[:, 0], table[:, 1:]
    if X.shape[1] == 1:
        X = X ** np.arange(1, len(terms) - intercept + 1)
    summary = jaxreg.LinearRegression(intercept).fit(X, y).summary()
    assert summary.std_error is not None
    return digits(summary.coef, coef), digits(summary.std_error, std_error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.dat"))
    if not paths:
        parser.error("the folder holds no .dat files")
    print("| file | coefficients | standard errors |\n| --- | --- | --- |")
    with jax.enable_x64(True):
        for path in paths:
            print("| {} | {:.1f} | {:.1f} |".format(path.stem, *check(path)))


if __name__ == "__main__":
    main()
