"""Seeded data sets. Each has 2,000 test rows."""

import numpy as np

from benchmarks.spec import Data

TEST_ROWS = 2000


def split(X: np.ndarray, y: np.ndarray) -> Data:
    return Data(X[TEST_ROWS:], y[TEST_ROWS:], X[:TEST_ROWS], y[:TEST_ROWS])


def standardise(a: np.ndarray) -> np.ndarray:
    return (a - a.mean(axis=0)) / a.std(axis=0)


def friedman(rows: int, features: int = 10) -> Data:
    """Friedman 1 with noise of standard deviation 1, then standardised."""
    rng = np.random.default_rng(0)
    X = rng.random((rows + TEST_ROWS, features))
    a, b, c, d, e = X[:, :5].T
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return split(standardise(X), standardise(y + rng.normal(size=len(y))))


def robot_arm(rows: int) -> Data:
    """The distance from a point to the tip of a planar arm with 8 noisy joints, standardised."""
    rng = np.random.default_rng(0)
    angles = rng.uniform(-np.pi / 2, np.pi / 2, (rows + TEST_ROWS, 8))
    tip = np.exp(1j * np.cumsum(angles + 0.1 * rng.normal(size=angles.shape), axis=1)).sum(axis=1)
    return split(standardise(angles), standardise(np.abs(tip - (2 + 2j))))


def linear(rows: int, features: int, true_features: int, correlation: float = 0.0) -> Data:
    """Normal features whose neighbours are correlated, with normal coefficients and unit noise."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(features, rows + TEST_ROWS))
    for j in range(1, features):
        X[j] = correlation * X[j - 1] + np.sqrt(1 - correlation**2) * X[j]
    signal = rng.normal(size=true_features) @ X[rng.choice(features, true_features, replace=False)]
    return split(np.ascontiguousarray(X.T), signal + rng.normal(size=len(signal)))
