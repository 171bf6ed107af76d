"""The data sets, panels and tables that the studies share."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

Tables = list[list[dict[str, Any]]]


class Problem(NamedTuple):
    """Noisy training rows, and test rows with no noise."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def mse(self, fitted: Any) -> float:
        return float(np.mean((np.asarray(fitted.predict(self.X_test)) - self.y_test) ** 2))

    def rmse(self, fitted: Any) -> float:
        return self.mse(fitted) ** 0.5


def curve(function: Any, low: float, high: float, noise: np.ndarray) -> Problem:
    """A function of one input at evenly spaced points, one for each value of the noise."""
    x, x_test = np.linspace(low, high, len(noise)), np.linspace(low, high, 1000)
    return Problem(x[:, None], function(x) + noise, x_test[:, None], function(x_test))


def sinc(rng: np.random.Generator, uniform: bool = False) -> Problem:
    noise = rng.uniform(-0.1, 0.1, 100) if uniform else 0.1 * rng.normal(size=100)
    return curve(lambda x: np.sinc(x / np.pi), -10, 10, noise)


def friedman(number: int, rng: np.random.Generator) -> Problem:
    """Friedman's problem 1, 2 or 3, with inputs scaled to [0, 1]: 240 rows, and 1,000 to test."""

    def sample(n: int, noisy: bool) -> tuple[np.ndarray, np.ndarray]:
        X = rng.random((n, 10 if number == 1 else 4))
        if number == 1:
            a, b, c, d, e = X[:, :5].T
            y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
        else:
            R, omega, L, C = (X * [100, 520 * np.pi, 1, 10] + [0, 40 * np.pi, 0, 1]).T
            reactance = omega * L - 1 / (omega * C)
            y = np.hypot(R, reactance) if number == 2 else np.arctan2(reactance, R)
        return X, y + noisy * (1 if number == 1 else y.std() / 3) * rng.normal(size=n)

    return Problem(*sample(240, True), *sample(1000, False))


def panels(figure: Figure, rows: int, columns: int) -> Any:
    figure.set_size_inches(4.4 * columns, 3.5 * rows)
    return figure.subplots(rows, columns)


def markdown(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)

    lines = rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)
