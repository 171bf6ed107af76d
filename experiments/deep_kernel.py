"""Train an equinox feature network end to end, through a kernel ridge fit and through an SVR fit.

The target depends on two hidden directions among 20 inputs. Each step fits the model to the
features of half the training rows, and descends on its error on the other half.
"""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxreg
from experiments.common import Tables, panels
from jaxreg import plot
from jaxreg.kernels import RBF

HEADS = {
    "kernel ridge": jaxreg.KernelRidge(RBF(), alpha=0.1, fit_intercept=True),
    "SVR": jaxreg.SVR(RBF(), C=1.0, solver="smo"),
}
OPTIMISER = optax.adamw(0.01, weight_decay=0.3)


def held_out_error(network: eqx.nn.MLP, head: Any, train: Any, test: Any) -> jax.Array:
    features = jax.vmap(network)
    fitted = head.fit(features(train[0]), train[1])
    return jaxreg.metrics.mse(test[1], fitted.predict(features(test[0])))


@eqx.filter_jit
def step(network: eqx.nn.MLP, state: Any, head: Any, train: Any, test: Any) -> tuple[Any, Any]:
    gradient = eqx.filter_grad(held_out_error)(network, head, train, test)
    updates, state = OPTIMISER.update(gradient, state, eqx.filter(network, eqx.is_array))
    return eqx.apply_updates(network, updates), state


def run(quick: bool, figure: Figure) -> Tables:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1600, 20))
    u, v = rng.normal(size=(2, 20)) / np.sqrt(20) @ X.T
    y = np.sin(2 * u) + u * v / 2 + 0.1 * rng.normal(size=len(X))
    train, test = (X[:600], y[:600]), (X[600:], y[600:])
    rows = []
    for ax, (name, head) in zip(panels(figure, 1, 2), HEADS.items(), strict=True):
        network = eqx.nn.MLP(20, 3, 16, 1, jax.nn.tanh, key=jax.random.key(0))
        state = OPTIMISER.init(eqx.filter(network, eqx.is_array))
        for _ in range(3 if quick else 300):
            halves = [(X[half], y[half]) for half in np.split(rng.permutation(600), 2)]
            network, state = step(network, state, head, *halves)
        raw = jaxreg.grid_search(head, {"kernel.lengthscale": [2, 4, 8]}, *train).fitted
        features = jax.vmap(network)
        learned = head.fit(features(train[0]), train[1]).predict(features(test[0]))
        plot.predicted_against_true(test[1], learned, ax=ax).set_title(f"{name}, learned features")
        rows.append(
            {
                "model": name,
                "test MSE, raw inputs": float(jaxreg.metrics.mse(test[1], raw.predict(test[0]))),
                "test MSE, learned features": float(held_out_error(network, head, train, test)),
            }
        )
    return [rows]
