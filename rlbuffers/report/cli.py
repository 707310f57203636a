"""The command `rlbuffers-report`."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rlbuffers.report.groups import Group, group_runs
from rlbuffers.report.runs import UnusableRun, find_runs, read_run

_NAME = "rlbuffers-report"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        _NAME,
        description="Groups the runs that differ only by seed. Prints the interquartile mean of "
        "each group's eval_return with a 95% bootstrap interval, and draws learning curves.",
    )
    parser.add_argument("runs", nargs="+", type=_path, metavar="RUNS", help="folders to search")
    parser.add_argument(
        "--out", required=True, type=_path, metavar="DIR", help="for summary.csv and curves.png"
    )
    arguments = parser.parse_args(argv)
    if missing := [name for name in ("scipy", "matplotlib") if not importlib.util.find_spec(name)]:
        _fail(
            f'The report needs {" and ".join(missing)}, from the extra "report". '
            f'Install it in the checkout with: pip install ".[report]"'
        )
    try:
        groups = _read_groups(arguments.runs)
    except OSError as error:
        _fail(f"{error.filename} cannot be searched for runs: {error.strerror}.")
    try:
        _report(groups, arguments.out)
    except OSError as error:
        _fail(f"The report cannot be written to --out {arguments.out}: {error.strerror}.")


def _read_groups(roots: list[Path]) -> list[Group]:
    for root in roots:
        if not find_runs([root]):
            _fail(f"{root} holds no run: no folder in it has a config.yaml or a result.json.")
    runs = []
    for folder in find_runs(roots):
        try:
            runs.append(read_run(folder))
        except UnusableRun as error:
            print(f"Left out {folder}, {error}.")
    if not runs:
        _fail("Every run is unfinished or damaged, so there is nothing to report.")
    groups, repeats = group_runs(runs)
    for run, first in repeats:
        print(
            f"Left out {run.folder}, not independent: it repeats seed {run.seed} and the settings "
            f"of {first.folder}."
        )
    return groups


def _report(groups: list[Group], out: Path) -> None:
    # These need the extra.
    from rlbuffers.report.figure import curves_figure
    from rlbuffers.report.summary import summarize
    from rlbuffers.report.table import format_table, write_csv

    out.mkdir(parents=True, exist_ok=True)
    summaries = [summarize(group) for group in groups]
    print("eval_return: the interquartile mean over seeds, and its 95% bootstrap interval\n")
    print(format_table(summaries), end="\n\n")
    for summary in summaries:
        for note in summary.notes:
            print(f"Note: {note}")
    if any(1 < len(group.runs) < 10 for group in groups):
        print("Note: with fewer than 10 seeds, bootstrap intervals tend to be too narrow.")
    if not groups[0].is_label_complete:
        print("Note: the groups differ in more settings than their labels name. See summary.csv.")
    write_csv(summaries, out / "summary.csv")
    curves_figure(summaries).savefig(out / "curves.png")
    print(f"Wrote {out / 'summary.csv'} and {out / 'curves.png'}.")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _fail(message: str) -> NoReturn:
    print(f"{_NAME}: {message}", file=sys.stderr)
    raise SystemExit(2)
