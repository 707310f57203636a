"""The Atari scores, as tables to print and as `atari.csv` and `atari_games.csv`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.report.atari_games import REFERENCES, SOURCE
from rlbuffers.report.atari_scores import Comparison, MethodScore
from rlbuffers.report.table import aligned, write_rows

_ESTIMATE = ["iqm", "low", "high"]


def format_tables(comparisons: Sequence[Comparison]) -> str:
    parts = [
        "Human-normalised scores in percent: interquartile means, with 95% bootstrap intervals\n"
        f"Random (0) and human (100) scores are from {SOURCE}."
    ]
    for score in comparisons[0].scores:
        rows = [["game", "runs", *_ESTIMATE]]
        for name, game in score.games.items():
            rows.append([name, str(len(game.seeds)), *_texts(game.over_seeds)])
        parts.append(f"By game, for {score.method.label}:\n{aligned(rows)}")
    for over, scores in comparisons:
        rows = [["method", "games", "seeds", "sticky", *_ESTIMATE, "atari5", "low", "high"]]
        for score in scores:
            about = [str(len(score.games)), score.seed_range, f"{score.method.protocol.sticky:g}"]
            rows.append([score.method.label, *about, *_texts(_aggregates(score))])
        parts.append(f"Over {over}:\n{aligned(rows)}")
    return "\n\n".join(parts)


def write_methods_csv(comparisons: Sequence[Comparison], path: Path) -> None:
    header = ["method", "over", "games", "runs", *_ESTIMATE, "atari5", "atari5_low", "atari5_high"]
    header += ["seeds", "sticky", "frames", "flaws", "reference"]
    rows: list[list[Any]] = [[*header, *comparisons[0].scores[0].method.group.settings]]
    for over, scores in comparisons:
        for score in scores:
            group = score.method.group
            protocol = score.method.protocol
            row = [group.label, over, len(score.games), sum(score.seed_counts)]
            row += _numbers(_aggregates(score))
            row.append({name: game.seeds for name, game in score.games.items()})
            row += [protocol.sticky, protocol.frames, "; ".join(protocol.flaws), SOURCE]
            rows.append([*row, *group.settings.values()])
    write_rows(rows, path)


def write_games_csv(comparison: Comparison, path: Path) -> None:
    header = ["method", "game", "runs", *_ESTIMATE, "mean", "seeds", "random", "human"]
    rows: list[list[Any]] = [[*header, "flaws", "reference"]]
    for score in comparison.scores:
        flaws = "; ".join(score.method.protocol.flaws)
        for name, game in score.games.items():
            row: list[Any] = [score.method.group.label, name, len(game.seeds)]
            row += _numbers([*game.over_seeds, game.normalized.mean()])
            rows.append([*row, game.seeds, *REFERENCES[name], flaws, SOURCE])
    write_rows(rows, path)


def _aggregates(score: MethodScore) -> list[np.ndarray | None]:
    return [*score.over_games, *(score.atari_5 or [None] * 3)]


def _numbers(values: Iterable[np.ndarray | None]) -> list[float | None]:
    return [None if value is None else float(value) for value in values]


def _texts(values: Iterable[np.ndarray | None]) -> list[str]:
    return ["-" if number is None else f"{number:.1f}" for number in _numbers(values)]
