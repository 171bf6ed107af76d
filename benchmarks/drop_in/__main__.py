"""Run scikit-learn's installed test modules with jaxreg's estimators in place of its own."""

import argparse
import os
import sys
from pathlib import Path

import pytest
import sklearn

from benchmarks.drop_in.plugin import Recorder, read_log
from benchmarks.drop_in.tables import MODULES, publish, tables


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.drop_in", description=__doc__)
    parser.add_argument("modules", nargs="*", metavar="MODULE", help=", ".join(MODULES))
    parser.add_argument("--log", type=Path, required=True, help="gets a line as each test ends")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for one test")
    parser.add_argument("--retry", action="store_true", help="run the log's failures again")
    parser.add_argument("--publish", action="store_true", help="write benchmarks/results/drop-in")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="choose tests, as in pytest")
    args = parser.parse_args()
    if unknown := set(args.modules) - set(MODULES):
        parser.error(f"unknown module {unknown.pop()!r}; the modules are {', '.join(MODULES)}")

    sys.dont_write_bytecode = True  # leave the installed package as it is
    root = Path(sklearn.__file__).parent
    files = [str(root / MODULES[name]) for name in args.modules or MODULES]
    settled = {"passed", "skipped", "unrelated"} | (set() if args.retry else {"failed"})
    options = ["-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}", "-k", args.k]
    options += ["-q", "-rN", "--tb=no", "--disable-warnings", "-p", "no:cacheprovider"]
    status = pytest.main([*options, *files], plugins=[Recorder(args.log, args.timeout, settled)])
    ended = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
    if status not in ended:
        sys.exit(f"The run stopped early. The same command goes on from {args.log}.")
    records = list(read_log(args.log).values())
    if args.publish:
        publish(records)
    print(tables(records))


if __name__ == "__main__":
    main()
