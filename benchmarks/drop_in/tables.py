MODULES = {
    "least-squares": "linear_model/tests/test_base.py",
    "ridge": "linear_model/tests/test_ridge.py",
    "lasso": "linear_model/tests/test_coordinate_descent.py",
    "sparse-lasso": "linear_model/tests/test_sparse_coordinate_descent.py",
    "glm": "linear_model/_glm/tests/test_glm.py",
    "huber": "linear_model/tests/test_huber.py",
    "quantile": "linear_model/tests/test_quantile.py",
    "kernel-ridge": "tests/test_kernel_ridge.py",
    "svr": "svm/tests/test_svm.py",
    "gaussian-process": "gaussian_process/tests/test_gpr.py",
    "tree": "tree/tests/test_tree.py",
}


def publish(r):
    pass


def tables(r):
    return ""
