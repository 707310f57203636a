"""The groups' final returns, as a table to print and as `summary.csv`."""

import csv
from pathlib import Path
from typing import Any

from rlbuffers.report.summary import Summary
from rlbuffers.training.config.roles import as_text

_COLUMNS = ["group", "runs", "iqm", "low", "high"]


def format_table(summaries: list[Summary]) -> str:
    rows = [_COLUMNS]
    for label, *numbers in map(_row, summaries):
        rows.append([label, *("-" if number is None else f"{number:.6g}" for number in numbers)])
    return aligned(rows)


def aligned(rows: list[list[str]]) -> str:
    """Aligns the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for label, *cells in rows
    )


def write_csv(summaries: list[Summary], path: Path) -> None:
    rows: list[list[Any]] = [[*_COLUMNS, "seeds", *summaries[0].group.settings]]
    for summary in summaries:
        seeds = [run.seed for run in summary.group.runs]
        rows.append([*_row(summary), seeds, *summary.group.settings.values()])
    write_rows(rows, path)


def write_rows(rows: list[list[Any]], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_cell, row) for row in rows)


def _row(summary: Summary) -> list[Any]:
    numbers = [None if number is None else float(number) for number in summary.eval_return]
    return [summary.group.label, len(summary.group.runs), *numbers]


def _cell(value: Any) -> str | float | None:
    if value is None or type(value) in (int, float):
        return value
    text = as_text(value)
    # A spreadsheet would run such text as a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
