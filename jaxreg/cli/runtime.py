"""The device and the precision that a command runs with."""

import contextlib
import enum
import os
from collections.abc import Iterator

import jax

from jaxreg.runtime import device as devices
from jaxreg.tables.workflows import device_name


class Device(enum.StrEnum):
    auto = "auto"
    cpu = "cpu"
    gpu = "gpu"


def find(choice: Device) -> devices.Device:
    """The chosen device. The CPU stays on offer beside it, whatever `JAX_PLATFORMS` lists."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")
    try:
        return jax.devices(None if choice == Device.auto else choice.value)[0]
    except RuntimeError:
        if choice == Device.gpu:
            raise ValueError(
                "JAX finds no GPU. Install jaxreg's cuda extra, or use --device cpu."
            ) from None
        jax.config.update("jax_platforms", "cpu")  # a GPU back end is installed but cannot start
        return jax.devices("cpu")[0]


@contextlib.contextmanager
def running_on(choice: Device) -> Iterator[str]:
    """Run with float64 enabled on the chosen device, and give its name."""
    device = find(choice)
    with jax.enable_x64(True), jax.default_device(device):
        devices.profile()  # a faulty file of the user's is one error, not one for each model
        yield device_name(device)
