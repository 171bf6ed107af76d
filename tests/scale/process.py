"""One of two processes that fit together: `python -m tests.scale.process PORT FOLDER NUMBER`."""

import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

import jaxreg
from tests.support import table

DATA = table()
MODELS = [jaxreg.Ridge(), jaxreg.GLM(link="log"), jaxreg.NystromRidge(n_centers=12)]


def results(*rows, mesh):
    found = [model.fit(*rows).predict(DATA[0]) for model in MODELS]
    search = jaxreg.grid_search(jaxreg.Ridge(), {"alpha": [0.1, 10]}, *DATA, mesh=mesh, refit=False)
    return np.concatenate([*found, [row["score"] for row in search.table]])


if __name__ == "__main__":
    port, folder, number = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(number),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    own = slice(0, 15) if number == "0" else slice(15, None)
    rows = jaxreg.shard(*(a[own] for a in DATA))
    mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
    with jaxreg.checkpoint(f"{folder}/checkpoint", every=0):
        results(*rows, mesh=mesh)
    multihost_utils.sync_global_devices("written")
    with jaxreg.checkpoint(f"{folder}/checkpoint"):
        np.save(f"{folder}/{number}.npy", results(*rows, mesh=mesh))
