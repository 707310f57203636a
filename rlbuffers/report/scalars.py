"""Reads what a run charted, from TensorBoard's event files or Lightning's CSV files."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import SessionLog

from rlbuffers.report.curves import Curve

_RETURN, _EVAL_RETURN, _SPEED = _TAGS = "charts/episodic_return", "eval/return", "charts/SPS"


class NoCurve(Exception):
    """Says why a run has no learning curve."""


class Scalars(NamedTuple):
    returns: Curve  # of training episodes, or offline of evaluations, by step
    seconds: Curve  # of training so far, by step, from step 0 on


class _Point(NamedTuple):
    tag: str
    step: int
    value: float


def read_scalars(folder: Path, env_steps: int, offline: bool = False) -> Scalars:
    """From the first logger whose charts reach the run's last step, `env_steps`."""
    causes = []
    for source, read in (("event files", _event_points), ("CSV files", _csv_points)):
        try:
            if (points := read(folder)) is not None:
                return _scalars(points, env_steps, offline)
        except NoCurve as error:
            causes.append(f"its {source} {error}")
        except (OSError, ValueError, csv.Error) as error:
            causes.append(f"its {source} are damaged ({error})")
    raise NoCurve(", and ".join(causes) or "it has neither event files nor a metrics.csv")


def _scalars(points: list[_Point], env_steps: int, offline: bool) -> Scalars:
    returns, speed = _curve(points, _EVAL_RETURN if offline else _RETURN), _curve(points, _SPEED)
    # TensorBoard's reader stops at a damaged record without a word.
    if (last := int(speed.x.max(initial=0))) != env_steps:
        raise NoCurve(f"end at step {last:,}, but the run ended at {env_steps:,}")
    if not len(returns.x):
        raise NoCurve("hold no evaluation" if offline else "hold no finished training episode")
    if not (np.isfinite(returns.y).all() and (speed.y > 0).all()):
        raise NoCurve("hold a return that is not finite, or a speed that is not positive")
    steps = np.append(0, speed.x)
    return Scalars(returns, Curve(steps, np.append(0, np.cumsum(np.diff(steps) / speed.y))))


def _curve(points: list[_Point], tag: str) -> Curve:
    values = {point.step: point.value for point in points if point.tag == tag}
    return Curve(*np.array(sorted(values.items()), float).reshape(-1, 2).T)


def _event_points(folder: Path) -> list[_Point] | None:
    points = list[_Point]()
    files = sorted(folder.glob("events.out.tfevents.*"))
    for file in files:
        for event in LegacyEventFileLoader(str(file)).Load():
            if event.session_log.status == SessionLog.START:
                points = [point for point in points if point.step < event.step]
            for value in event.summary.value:
                if value.tag in _TAGS:
                    points.append(_Point(value.tag, event.step, value.simple_value))
    return points if files else None


def _csv_points(folder: Path) -> list[_Point] | None:
    points = list[_Point]()
    files = {
        int(version[1]): file
        for file in folder.glob("csv/*/metrics.csv")
        if (version := re.fullmatch(r"version_(\d+)", file.parent.name))
    }
    for number in sorted(files):
        if later := list(_csv_file_points(files[number])):
            first_step = min(point.step for point in later)
            # The process began at a checkpoint, and speed is charted wherever one is saved.
            saves = [p.step for p in points if p.tag == _SPEED and p.step < first_step]
            checkpoint_step = max(saves, default=0)
            points = [point for point in points if point.step <= checkpoint_step] + later
    return points if files else None


def _csv_file_points(path: Path) -> Iterator[_Point]:
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            # A killed process may leave half a row, in which half a number looks like a whole one.
            if None in row.values():
                continue
            for tag in _TAGS:
                if row.get(tag):
                    yield _Point(tag, int(row.get("step", "")), float(row[tag]))
