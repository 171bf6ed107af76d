"""Each row's prediction by the fit without that row, from the fit to all rows.

| module | holds |
| --- | --- |
| `problem` | A fit that is linear in its coefficients, and the result. Read it first. |
| `newton` | One Newton step for each row, on the active coefficients. |
| `corrections` | More work for the rows whose steps are too long for that. |
| `smoothing` | The derivatives that stand for those of a piecewise linear loss. |
| `dual` | The same step for a kernel expansion over the rows. |
| `pivots` | Its correction for a loss with kinks. |
"""
