"""Why each of scikit-learn's tests fails. A failure that is not known here is counted as such."""

import re

UNEXPLAINED = "Not explained."

_TREE = "A tree with several targets, another criterion, random splits or a least weight a leaf."
_KERNEL = "A kernel that is not supported, or rows of text for one."
_REFUSED = "Input that jaxreg refuses: a negative weight, an infinite `C`, a kernel's wrong shape."
_WORDING = "The error or warning is there, in other words or of another class."
_THEIR_LIMITS = "It expects an error or a warning about input or settings that jaxreg simply fits."
_THEIR_SOLVERS = "It reads the workings of scikit-learn's solvers: names, steps, private parts."
_FLOAT32 = "`RidgeCV` fits float32 in float32, and the test needs float64's accuracy."
_TOLERANCE = "Two fits, each stopped by its `tol` or `max_iter`, differ by more than is allowed."
_CONVENTION = "Another choice between tied splits, or for a constant target or a tiny feature."
_ATTRIBUTE = "An attribute is missing or dense: `sparse_coef_`, `dual_gap_`, `support_vectors_`."

_BY_ERROR = {
    r"DecisionTreeRegressor does not support": _TREE,
    r"does not support (the )?kernel|could not convert string to float": _KERNEL,
    r"DID NOT (RAISE|WARN)": _THEIR_LIMITS,
    r"Regex pattern did not match": _WORDING,
}
_BY_TEST = {
    _TREE: "error",
    _KERNEL: "gpr_fit_error",
    _REFUSED: "svr_errors negative_weight_equal_coeffs svm_with_infinite_C",
    _WORDING: "enet_nonfinite_params linalg_warning_with_newton_solver",
    _THEIR_SOLVERS: (
        "ridge_regression n_iter inplace_data_preprocessing enet_copy_X_False_check_input_False "
        "lassoCV_does_not_set_precompute tweedie_link_argument tweedie_link_auto"
    ),
    _TOLERANCE: (
        "warm_start enet_ridge_consistency sparse_dense_equality huber_sample_weights "
        "1d_multioutput_enet_and_multitask_enet_cv 1d_multioutput_lasso_and_multitask_lasso_cv"
    ),
    _CONVENTION: (
        "importances_gini_equal_squared_error almost_constant_feature uniform_targets "
        "with_only_one_non_constant_features"
    ),
    _ATTRIBUTE: (
        "sparse_coef multi_task_lasso_and_enet multi_task_lasso_readonly_data "
        "sparse_fit_support_vectors_empty"
    ),
}
_INEXACT_IN_FLOAT32 = ("ridge_gcv_vs_ridge_loo_cv", "regularization_limits_ridge_gcv")


def reason_for(function: str, error: str) -> str:
    """The reason why a test function gave this error."""
    name = function.removeprefix("test_")
    if name in _INEXACT_IN_FLOAT32 and "rtol=0.0001" in error:  # the tolerance for float32
        return _FLOAT32
    by_test = (reason for reason, names in _BY_TEST.items() if name in names.split())
    by_error = (reason for pattern, reason in _BY_ERROR.items() if re.search(pattern, error))
    return next(by_test, None) or next(by_error, UNEXPLAINED)
