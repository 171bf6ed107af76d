"""Run scikit-learn's installed test modules with jaxreg's estimators in place of its own."""

import argparse
import json
import os
import sys
from pathlib import Path

import pytest
import sklearn

from benchmarks.drop_in.plugin import Recorder, read_log
from benchmarks.drop_in.tables import Result, summary, tables
from benchmarks.report import RESULTS
from jaxreg.runtime.atomic import atomic_write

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


def run(module: str, recorder: Recorder, expression: str) -> Result:
    """Run those of a module's tests that the log lacks, and sum up all that it then holds."""
    root, path = Path(sklearn.__file__).parent, MODULES[module]
    options = ["-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}", "-k", expression]
    options += ["-q", "-rN", "--tb=no", "--disable-warnings", "-p", "no:cacheprovider"]
    status = pytest.main([*options, str(root / path)], plugins=[recorder])
    ended = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
    if status not in ended:
        sys.exit(f"The run stopped early. The same command goes on from {recorder.log}.")
    records = [r for test, r in read_log(recorder.log).items() if test.startswith(f"{path}::")]
    return {"module": module, "path": path, "version": sklearn.__version__, **summary(records)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.drop_in", description=__doc__)
    parser.add_argument("modules", nargs="*", metavar="MODULE", help=", ".join(MODULES))
    parser.add_argument("--log", type=Path, required=True, help="gets a line as each test ends")
    parser.add_argument("--timeout", type=int, default=300, help="core-seconds for one test")
    parser.add_argument("--retry", action="store_true", help="run the log's failures again")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="some tests; saves no result")
    args = parser.parse_args()
    if unknown := set(args.modules) - set(MODULES):
        parser.error(f"unknown module {unknown.pop()!r}; the modules are {', '.join(MODULES)}")

    sys.dont_write_bytecode = True  # leave the installed package as it is
    settled = {"passed", "skipped", "unrelated"} | (set() if args.retry else {"failed"})
    recorder = Recorder(args.log, args.timeout, settled)
    results = []
    for module in args.modules or MODULES:
        results.append(run(module, recorder, args.k))
        if not args.k:
            (folder := RESULTS / "drop-in").mkdir(exist_ok=True)
            with atomic_write(folder / f"{module}.json", "w") as file:
                file.write(json.dumps(results[-1], indent=1) + "\n")
    print(tables(results))


if __name__ == "__main__":
    main()
