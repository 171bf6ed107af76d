"""The objectives on which the races of losses and penalties are matched, in NumPy and float64."""

from collections.abc import Callable
from typing import Any

import numpy as np

Objective = Callable[[Any, np.ndarray, np.ndarray], float]
"""From a fit of any library, and the training rows and targets."""


def _parts(model: Any, X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients and the residuals."""
    names = ("coef_", "intercept_") if hasattr(model, "coef_") else ("coef", "intercept")
    coef, intercept = (np.asarray(getattr(model, name), float) for name in names)
    return coef, y - X @ coef - intercept


def pinball(level: float) -> Objective:
    def objective(model: Any, X: np.ndarray, y: np.ndarray) -> float:
        _, r = _parts(model, X, y)
        return float(np.mean(np.maximum(level * r, (level - 1) * r)))

    return objective


def scaled_huber(epsilon: float = 1.35, alpha: float = 1e-4) -> Objective:
    """That of scikit-learn's `HuberRegressor`, over the number of rows."""

    def objective(model: Any, X: np.ndarray, y: np.ndarray) -> float:
        coef, r = _parts(model, X, y)
        scale = float(model.scale_ if hasattr(model, "scale_") else model.scale)
        z = np.abs(r) / scale
        loss = np.where(z <= epsilon, z**2, 2 * epsilon * z - epsilon**2)
        return float(scale * np.mean(1 + loss) + alpha * coef @ coef / len(y))

    return objective


def group_lasso(size: int, alpha: float) -> Objective:
    """For consecutive groups of that size, each of weight 1."""

    def objective(model: Any, X: np.ndarray, y: np.ndarray) -> float:
        coef, r = _parts(model, X, y)
        return float(
            np.mean(r**2) / 2 + alpha * np.linalg.norm(coef.reshape(-1, size), axis=1).sum()
        )

    return objective


def mcp(alpha: float, gamma: float = 3.0) -> Objective:
    def objective(model: Any, X: np.ndarray, y: np.ndarray) -> float:
        coef, r = _parts(model, X, y)
        size = np.minimum(np.abs(coef), gamma * alpha)
        return float(np.mean(r**2) / 2 + np.sum(alpha * size - size**2 / (2 * gamma)))

    return objective
