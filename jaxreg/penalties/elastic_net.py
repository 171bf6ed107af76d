"""The penalties of the lasso and of ridge regression, and their mixture."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxreg.core.hyper import NON_NEGATIVE, UNIT, Hyper, hyper
from jaxreg.penalties.base import ByFeature, Coef, Polyhedral, by_feature, soft_threshold


class Thresholding(ByFeature):
    """A penalty whose convex part is alpha |coef|₁."""

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0, vector=True)

    def __call__(self, coef: Coef) -> Array:
        return jnp.sum(by_feature(self.alpha, coef) * jnp.abs(coef) + self.concave(coef))

    def prox(self, point: Coef, step: Array) -> Coef:
        return soft_threshold(point, step * by_feature(self.alpha, point))

    def _polyhedral(self) -> Polyhedral:
        return Polyhedral(l1=self.alpha)


class L1(Thresholding):
    """alpha |coef|₁, the penalty of the lasso.

    Args:
        alpha: The strength, or one for each feature. 0 leaves a feature unpenalised.
    """


class L2(ByFeature):
    """alpha |coef|² / 2, the penalty of ridge regression.

    Args:
        alpha: The strength, or one for each feature.
    """

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0, vector=True)

    def __call__(self, coef: Coef) -> Array:
        return jnp.sum(by_feature(self.alpha, coef) * coef**2) / 2

    def prox(self, point: Coef, step: Array) -> Coef:
        return point / (1 + step * by_feature(self.alpha, point))

    def _is_sparse(self) -> bool:
        return False

    def _polyhedral(self) -> Polyhedral:
        return Polyhedral(l2=self.alpha)


class ElasticNet(ByFeature):
    """alpha (l1_ratio |coef|₁ + (1 - l1_ratio) |coef|² / 2).

    Args:
        alpha: The strength, or one for each feature.
        l1_ratio: The share of the L1 term.
    """

    __saved_as__ = "ElasticNetPenalty"  # the model has this name

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0, vector=True)
    l1_ratio: Hyper = hyper(UNIT, 0.5)

    def __call__(self, coef: Coef) -> Array:
        mixture = self.l1_ratio * jnp.abs(coef) + (1 - self.l1_ratio) * coef**2 / 2
        return jnp.sum(by_feature(self.alpha, coef) * mixture)

    def prox(self, point: Coef, step: Array) -> Coef:
        strength = step * by_feature(self.alpha, point)
        kept = soft_threshold(point, strength * self.l1_ratio)
        return kept / (1 + strength * (1 - self.l1_ratio))

    def _polyhedral(self) -> Polyhedral:
        return Polyhedral(l1=self.alpha * self.l1_ratio, l2=self.alpha * (1 - self.l1_ratio))
