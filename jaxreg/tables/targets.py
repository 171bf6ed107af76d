"""The scale on which a model sees its target: as it is, or as a logarithm."""

from typing import Literal

import equinox as eqx
import numpy as np
import pandas as pd

from jaxreg.io.layout import target_values


class TargetScale(eqx.Module):
    """What is done to the target before it is encoded, and undone in every prediction.

    Attributes:
        kind: "plain", "log", or "log1p" for log(1 + y).
    """

    __saved_as__ = "TableTargetScale"

    kind: Literal["plain", "log", "log1p"] = "plain"

    @classmethod
    def logarithm_for(cls, target: pd.Series) -> "TargetScale":
        """log(y) for a positive target, and log(1 + y) for one that has zeros.

        Args:
            target: The training rows' column.
        """
        least = target_values(target).min()
        if least < 0:
            raise ValueError(
                f"A log target cannot be negative, but {target.name!r} holds {least:g}."
            )
        return cls("log" if least > 0 else "log1p")

    def label(self, name: str) -> str:
        """What the model predicts, such as "log(price)".

        Args:
            name: The target's name.
        """
        return {"plain": name, "log": f"log({name})", "log1p": f"log(1 + {name})"}[self.kind]

    def forward(self, y: np.ndarray) -> np.ndarray:
        """Targets on this scale.

        Args:
            y: Targets in the table's units.
        """
        if self.kind == "plain":
            return y
        if y.min() < 0 or (y.min() == 0 and self.kind == "log"):
            raise ValueError(f"The model predicts {self.label('y')}, so y cannot be {y.min():g}.")
        return np.log(y) if self.kind == "log" else np.log1p(y)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        """Values in the table's units. One that is too large for a float is infinite.

        Args:
            values: Values on this scale.
        """
        if self.kind == "plain":
            return values
        with np.errstate(over="ignore"):
            return np.exp(values) if self.kind == "log" else np.expm1(np.maximum(values, 0))
