"""A linear model with any loss and any penalty.

With residuals r = y - X β - b and weights that sum to 1, the objective is Σ w loss(r) + penalty(β).

| module | holds |
| --- | --- |
| `problem` | The inputs, and the loss as a function of the residuals |
| `curvature` | The Hessian of a smooth loss, with the intercept and the scale eliminated |
| `quadratic` | A quadratic model of that loss |
| `descent`, `proximal_point` | The short and the long steps that minimise a model |
| `newton` | The proximal Newton method, which solves one such model after another |
| `smooth` | That method's solution, with its derivative |
| `piecewise` | A piecewise-linear loss and its penalty as a sum of hinges |
| `interior_point` | The method that minimises such a sum |
| `vertex` | That method's solution, with its derivative |
"""
