"""Run the benchmarks beside their peers, and print a Markdown table. It needs the `test` extra."""

from __future__ import annotations

import argparse
import compileall
import importlib
import sys
import tempfile
from pathlib import Path

import harness
from tabulate import tabulate

SUITES = sorted(path.stem.removeprefix("suite_") for path in Path(__file__).parent.glob("suite_*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the size of the inputs")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved runs of each command; the median counts")
    parser.add_argument("--match", default="", help="only the jobs whose titles contain this")
    parser.add_argument("--folder", type=Path, help="where to put the inputs (default: the temporary folder)")
    options = parser.parse_args()
    # An editable install may have no bytecode, which an ordinary install has.
    for package in ("ckpttool", "formats"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    table = []
    for suite in options.suites or SUITES:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for case in importlib.import_module(f"suite_{suite}").cases(Path(folder), options.scale):
                if options.match in case.title:
                    rows = harness.rows(case, harness.compare(case, options.rounds))
                    print(*(" | ".join(row) for row in rows), sep="\n", file=sys.stderr)
                    table += rows
    print(tabulate(table, ["Job", "ckpttool", "GB read", "Peer", "The peer", "Result", "Target"], "github"))


if __name__ == "__main__":
    main()
