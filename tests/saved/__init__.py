"""Model files that released versions wrote. They are never rewritten.

Each holds a fit, the rows to ask it about, and the answers that it gave.
"""

from pathlib import Path
from typing import Any

import equinox as eqx
import numpy as np

FOLDER = Path(__file__).parent


class Record(eqx.Module):
    model: Any
    fitted: Any
    query: Any
    answers: dict


def answers(fitted, query):
    methods = ["predict"]
    if getattr(fitted, "has_std", hasattr(fitted, "predict_std")):
        methods.append("predict_std")
    return {name: np.asarray(getattr(fitted, name)(query)) for name in methods}
