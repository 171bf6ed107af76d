"""Run the studies, and print their numbers as Markdown tables."""

import argparse

import jax

from experiments import deep_kernel, lengthscales

STUDIES = {"lengthscales": lengthscales.run, "deep-kernel": deep_kernel.run}


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(STUDIES))
    parser.add_argument("--quick", action="store_true", help="a few steps, to see that it all runs")
    parser.add_argument(
        "--device", choices=["cpu", "gpu"], help="by default, a GPU if there is one"
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(STUDIES):
        parser.error(f"unknown study {unknown.pop()!r}; the studies are {', '.join(STUDIES)}")
    if args.device == "gpu" and jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU")
    with jax.enable_x64(True), jax.default_device(jax.devices(args.device)[0]):
        for name in args.names or STUDIES:
            rows = STUDIES[name](args.quick)
            print(f"\n## {name}\n")
            for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
                print(
                    "|", " | ".join(f"{c:.3g}" if isinstance(c, float) else c for c in cells), "|"
                )


if __name__ == "__main__":
    main()
