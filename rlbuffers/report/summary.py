"""Works out what the report says of a group, with notes on whatever could mislead."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlbuffers.report.curves import Band, Curve, aggregate, binned
from rlbuffers.report.estimates import Estimate, estimate
from rlbuffers.report.groups import Group
from rlbuffers.report.runs import Run
from rlbuffers.report.scalars import NoCurve, read_scalars
from rlbuffers.training.config.roles import as_text


class RunCurves(NamedTuple):
    by_steps: Curve
    by_seconds: Curve


@dataclass(frozen=True)
class Summary:
    group: Group
    eval_return: Estimate
    run_curves: dict[Path, RunCurves]  # by folder, of the runs that have them
    by_steps: Band | None
    by_seconds: Band | None
    notes: list[str]


def summarize(group: Group) -> Summary:
    notes = _notes_on_results(group)
    run_curves = dict[Path, RunCurves]()
    for run in group.runs:
        try:
            returns, seconds = read_scalars(run.folder, run.result["env_steps"], run.is_offline)
        except NoCurve as error:
            notes.append(f"{run.folder} has no curve: {error}. Its eval_return counts.")
            continue
        notes += _notes_on_gaps(run, seconds.x)
        curve = returns if run.is_offline else binned(returns, run.result["env_steps"])
        run_curves[run.folder] = RunCurves(curve, Curve(seconds.at(curve.x), curve.y))

    by_steps = [each.by_steps for each in run_curves.values()]
    by_seconds = [each.by_seconds for each in run_curves.values()]
    bands = {}
    for unit, curves in (("steps", by_steps), ("seconds", by_seconds)):
        bands[unit] = aggregate(curves) if curves else None
        if curves and bands[unit] is None:
            notes.append(f"{group.label} has no curve by {unit}: those of its runs do not overlap.")
    eval_return = estimate([run.result["eval_return"] for run in group.runs])
    return Summary(group, eval_return, run_curves, bands["steps"], bands["seconds"], notes)


def _notes_on_results(group: Group) -> list[str]:
    notes = []
    if len(group.runs) == 1:
        notes.append(f"{group.label}: one seed gives no interval.")
    for key in ("versions", "device"):
        if len({as_text(run.result.get(key)) for run in group.runs}) > 1:
            notes.append(f"{group.label} mixes runs that differ in {key}; see their result.json.")
    for run in group.runs:
        steps, total = int(run.result["env_steps"]), int(run.config["total_steps"])
        if run.result.get("updates") == 0:
            notes.append(f"{run.folder} made no update, so its agent has learned nothing.")
        for change in run.config.get("changes", []):
            notes.append(
                f"{run.folder} changed {as_text(change['key'])} from {as_text(change['was'])} to "
                f"{as_text(change['now'])} at step {change['step']:,}."
            )
        if steps < total:
            notes.append(
                f"{run.folder} stopped at step {steps:,} of {total:,}. Its eval_return counts, "
                f"and its group's curves go no further."
            )
    return notes


def _notes_on_gaps(run: Run, steps: np.ndarray) -> list[str]:
    """A killed process loses the points that its logger had not yet written."""
    widths = np.diff(steps)
    # Points are further apart than `log_every` where a vector step is longer than that.
    usual = max(run.config["log_every"], widths.min())
    gaps = np.flatnonzero(widths >= 2 * usual)
    if not len(gaps):
        return []
    first, last = steps[gaps[0]], steps[gaps[-1] + 1]
    return [
        f"{run.folder} has gaps in its charts between steps {first:,.0f} and {last:,.0f}, so its "
        f"curves and seconds are estimates."
    ]
