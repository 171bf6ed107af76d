"""RBF networks, the perceptron and basis regression."""

import dataclasses
from typing import Any

import numpy as np

from jaxreg.models import mlp, rbf
from jaxreg.models.basis import BasisRegression as CoreBasisRegression
from jaxreg.models.linear import LinearRegression
from jaxreg.sklearn.base import Estimator, estimator


@estimator
class _Trained(Estimator):
    optimizer: Any = "adam"
    learning_rate: float = 0.01
    batch_size: int | None = 256
    max_iter: int = 2000
    validation_share: float = 0.1
    patience: int | None = 30
    tol: float | None = None
    verbose: bool = False
    random_state: Any = None

    _many_targets = True

    def _settings(self, model: type) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(model)}

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        self.n_iter_ = int(fitted.info.n_iter)
        history = fitted.history
        self.loss_curve_ = None if history is None else history.training
        self.validation_curve_ = None if history is None else history.validation


@estimator
class RBFNetwork(_Trained):
    """`jaxreg.RBFNetwork`. It has `centers_`, `widths_`, `coef_`, `intercept_` and `coverage_`."""

    n_centers: int | None = None
    centers: Any = "kmeans"
    widths: Any = "auto"
    weights: Any = "pinv"
    training: str = "staged"
    radial: Any = "gaussian"
    init: str = "staged"
    freeze: Any = ()

    def _build(self, X: np.ndarray, w: np.ndarray) -> rbf.RBFNetwork:
        return rbf.RBFNetwork(**self._settings(rbf.RBFNetwork))

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        network = fitted.network
        self.centers_, self.widths_ = network.centers, np.exp(network.log_widths)
        self.coef_, self.intercept_ = network.weights.T, network.bias[()]
        self.coverage_, self.overlap_ = float(fitted.coverage), float(fitted.overlap)


@estimator
class MLP(_Trained):
    """`jaxreg.MLP`. `coefs_` and `intercepts_` are laid out as in scikit-learn's `MLPRegressor`."""

    width: int = 64
    depth: int = 1
    activation: str = "tanh"

    def _build(self, X: np.ndarray, w: np.ndarray) -> mlp.MLP:
        return mlp.MLP(**self._settings(mlp.MLP))

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.coefs_ = [weight.T for weight in fitted.weights]
        self.intercepts_ = list(fitted.biases)


@estimator
class BasisRegression(Estimator):
    """`jaxreg.BasisRegression`. `model` is a core linear model, and by default least squares."""

    basis: Any = 2
    model: Any = None

    @property
    def _many_targets(self) -> bool:  # type: ignore[override]
        return getattr(self.model, "many_targets", True)

    def _build(self, X: np.ndarray, w: np.ndarray) -> CoreBasisRegression:
        return CoreBasisRegression(
            self.basis, LinearRegression() if self.model is None else self.model
        )

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        self.coef_, self.intercept_ = fitted.coef.T, fitted.intercept[()]
