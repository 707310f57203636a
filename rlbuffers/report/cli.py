"""The command `rlbuffers-report`."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from rlbuffers.report.atari_methods import Method, find_methods
from rlbuffers.report.groups import Group, group_runs
from rlbuffers.report.runs import UnusableRun, find_runs, read_run

if TYPE_CHECKING:
    from rlbuffers.report.summary import Summary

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
    parser.add_argument(
        "--atari",
        action="store_true",
        help="also report human-normalised scores, their interquartile mean over games and the "
        "Atari-5 score, and write atari.csv, atari_games.csv and atari.png",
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
    methods = _read_methods(groups) if arguments.atari else []
    try:
        summaries = _report(groups, arguments.out)
        if methods:
            _report_atari(methods, summaries, arguments.out)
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


def _read_methods(groups: list[Group]) -> list[Method]:
    methods, left_out = find_methods([run for group in groups for run in group.runs])
    for run, cause in left_out:
        print(f"Left out of the Atari scores: {run.folder}, {cause}.")
    if not methods:
        _fail("--atari needs a run on one of the 57 games with reference scores, and found none.")
    return methods


def _report(groups: list[Group], out: Path) -> list["Summary"]:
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
    return summaries


def _report_atari(methods: list[Method], summaries: list["Summary"], out: Path) -> None:
    # These need the extra.
    from rlbuffers.report.atari_figure import atari_figure
    from rlbuffers.report.atari_scores import compare, notes_on
    from rlbuffers.report.atari_table import format_tables, write_games_csv, write_methods_csv

    curves = {folder: each for summary in summaries for folder, each in summary.run_curves.items()}
    comparisons = compare(methods, curves)
    print(f"\n{format_tables(comparisons)}\n")
    for note in notes_on(comparisons):
        print(f"Note: {note}")
    write_methods_csv(comparisons, out / "atari.csv")
    write_games_csv(comparisons[0], out / "atari_games.csv")
    atari_figure(comparisons).savefig(out / "atari.png")
    print(f"Wrote {out / 'atari.csv'}, {out / 'atari_games.csv'} and {out / 'atari.png'}.")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _fail(message: str) -> NoReturn:
    print(f"{_NAME}: {message}", file=sys.stderr)
    raise SystemExit(2)
