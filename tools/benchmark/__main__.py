"""Measures dpdoctor against its speed goals. Each ratio compares runs made side by side on this machine."""

import argparse
import sys

import real
import simulated
from rich import box
from rich.console import Console
from rich.table import Table
from rows import Figure, Row

ROWS = {row.name: row for row in (*real.ROWS, *simulated.ROWS)}


def table_of(results: list[tuple[Row, Figure]]) -> Table:
    table = Table("Row", "What", "Figure", "CPU time", "Goal", "Holds", box=box.MARKDOWN)
    for row, figure in results:
        cpu = "" if figure.cpu_ratio is None else f"{figure.cpu_ratio:.2f}×"
        goal = "" if figure.goal is None else f"{figure.goal:g}{figure.unit}"
        holds = "" if figure.goal is None else "yes" if figure.holds else "NO"
        value = f"{figure.value:.2f}" if isinstance(figure.value, float) else figure.value
        table.add_row(row.name, figure.what, f"{value}{figure.unit}", cpu, goal, holds)
    return table


def main() -> int:
    listing = "\n".join(f"  {row.name:10} {row.measure.__doc__}" for row in ROWS.values())
    parser = argparse.ArgumentParser(
        "benchmark", description=__doc__, epilog=f"rows:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: every row that this machine can run")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="take the median of N runs (default: 3)")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    results = []
    for row in (ROWS[name] for name in args.rows or ROWS):
        obstacle = row.obstacle()
        print(f"{row.name}: {f'skipped, as {obstacle}' if obstacle else 'measuring'}", file=sys.stderr)
        if not obstacle:
            results += [(row, figure) for figure in row.measure(args.repeats)]
    Console(width=140).print(table_of(results))
    return 0 if results and all(figure.holds for _, figure in results) else 1


if __name__ == "__main__":
    sys.exit(main())
