"""Each row's held-out prediction, for `leave_one_out` and for cv="loo".

A rule poses a model's fit as one of the problems of `solvers.held_out`.

| module | holds |
| --- | --- |
| `rules` | Which rule serves which model, and which models are refused. |
| `rows` | The fit, its rule, and the refits of the rows that the rule leaves in doubt. |
| `linear` | The rules for least squares, the lasso and GLMs. |
| `kernel` | Those for kernel models and RBF networks. |
| `any_loss` | Those for `LinearModel` and `KernelModel`. |
| `trees` | Those for trees. |
| `by_derivatives` | The rule for any other model. |
"""

from jaxreg.selection.held_out.rows import each_row
from jaxreg.selection.held_out.rules import check_selection, is_smooth, require_derivatives

__all__ = ["check_selection", "each_row", "is_smooth", "require_derivatives"]
