"""Which solver works on the dual, and when."""

import equinox as eqx
import jax.numpy as jnp

from jaxreg.solvers import driver
from jaxreg.solvers.svr import dual, smo
from jaxreg.solvers.svr.dual import Problem


@eqx.filter_jit
def _start(p: Problem) -> smo.State:
    return smo.start(p, jnp.zeros_like(p.y), jnp.int32(0))


def minimise(p: Problem) -> dual.State:
    return driver.run(smo.step, p, _start(p))
