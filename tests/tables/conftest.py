import pandas as pd
import pytest

from tests.support import table


@pytest.fixture
def frame():
    """y rests on a, b and c, and not on d or e. The shapes are those that other tests compile."""
    X, y, _ = table()
    return pd.DataFrame(X, columns=list("abcde")).assign(y=y + 4)
