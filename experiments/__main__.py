"""Run the studies. Each writes its figure as NAME.png, and its numbers as NAME.md."""

import argparse
import importlib
import tempfile
from pathlib import Path

import jax
from matplotlib.figure import Figure

from experiments.common import markdown
from jaxreg.cli import runtime

STUDIES = [
    "auto-mpg",
    "polynomial-svr",
    "sparsity",
    "rvr-convergence",
    "rbf-rules",
    "piecewise",
    "cost",
    "lengthscales",
    "deep-kernel",
    "corrupted-targets",
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(STUDIES))
    parser.add_argument("--quick", action="store_true", help="a few steps, to see that it all runs")
    parser.add_argument(
        "--device", choices=["cpu", "gpu"], help="by default, a GPU if there is one"
    )
    parser.add_argument(
        "--output", type=Path, help="default: experiments/results, or nowhere with --quick"
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(STUDIES):
        parser.error(f"unknown study {unknown.pop()!r}; the studies are {', '.join(STUDIES)}")
    try:
        device = runtime.find(runtime.Device(args.device or "auto"))
    except ValueError as error:
        parser.error(str(error))
    with jax.enable_x64(True), jax.default_device(device), tempfile.TemporaryDirectory() as spare:
        folder = args.output or (Path(spare) if args.quick else Path(__file__).parent / "results")
        folder.mkdir(parents=True, exist_ok=True)
        for name in args.names or STUDIES:
            study = importlib.import_module(f"experiments.{name.replace('-', '_')}")
            figure = Figure(layout="constrained")
            tables = "\n\n".join(map(markdown, study.run(args.quick, figure)))
            text = f"# {name}\n\n{study.__doc__.strip()}\n\n![]({name}.png)\n\n{tables}\n"
            figure.savefig(folder / f"{name}.png", dpi=80)
            (folder / f"{name}.md").write_text(text, encoding="utf-8")
            print(f"\n## {name}\n\n{tables}", flush=True)


if __name__ == "__main__":
    main()
