"""Print the benchmark tables for whatever device JAX finds."""

import argparse
import os

import jax
import numpy as np

from . import eiv, estimator, interfaces, regression, studies, sysid, tables

TABLES = (
    estimator.TABLES
    | regression.TABLES
    | studies.TABLES
    | sysid.TABLES
    | eiv.TABLES
    | interfaces.TABLES
    | tables.TABLES
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)}; default all")
    parser.add_argument("--dtype", choices=["float64", "float32"], help="default both")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")

    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__} on {device}, {os.cpu_count()} cores")
    for dtype in [args.dtype] if args.dtype else ["float64", "float32"]:
        jax.config.update("jax_enable_x64", dtype == "float64")
        for table in args.tables or TABLES:
            TABLES[table](np.dtype(dtype), args.rounds)


if __name__ == "__main__":
    main()
