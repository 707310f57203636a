"""Works out the methods' human-normalised scores, with notes on whatever could mislead."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlbuffers.report.atari_games import REFERENCES
from rlbuffers.report.atari_methods import Method
from rlbuffers.report.curves import Band, Curve, aggregate
from rlbuffers.report.estimates import Estimate, estimate, estimate_over_tasks, stratified
from rlbuffers.report.summary import RunCurves

# Aitchison et al., "Atari-5: Distilling the Arcade Learning Environment down to Five Games".
ATARI_5_WEIGHTS = {
    "BattleZone": 0.3820,
    "DoubleDunk": 0.0679,
    "NameThisGame": 0.3108,
    "Phoenix": 0.1241,
    "Qbert": 0.0805,
}


class Atari5(NamedTuple):
    score: np.ndarray
    low: np.ndarray | None
    high: np.ndarray | None


class GameScore(NamedTuple):
    seeds: list[int]
    normalized: np.ndarray  # of each seed
    over_seeds: Estimate


@dataclass(frozen=True)
class MethodScore:
    """All scores are human-normalised, in percent."""

    method: Method
    games: dict[str, GameScore]
    over_games: Estimate
    atari_5: Atari5 | None
    by_steps: Band | None
    by_seconds: Band | None
    no_curve: str | None  # why it lacks one of the two

    @property
    def seed_counts(self) -> list[int]:
        return [len(game.seeds) for game in self.games.values()]

    @property
    def seed_range(self) -> str:
        fewest, most = min(self.seed_counts), max(self.seed_counts)
        return str(most) if fewest == most else f"{fewest} to {most}"


class Comparison(NamedTuple):
    over: str  # which games count
    scores: list[MethodScore]


def compare(methods: Sequence[Method], curves: Mapping[Path, RunCurves]) -> list[Comparison]:
    """Scores each method on its own games. If those differ, a second has the games all share."""
    own = [_score(method, _game_scores(method), curves) for method in methods]
    shared = [game for game in own[0].games if all(game in score.games for score in own)]
    if all(list(score.games) == shared for score in own):
        return [Comparison("all games", own)]
    comparisons = [Comparison("each method's own games", own)]
    if shared:
        scores = [_score(s.method, {game: s.games[game] for game in shared}, curves) for s in own]
        comparisons.append(Comparison("the games that all methods have", scores))
    return comparisons


def _game_scores(method: Method) -> dict[str, GameScore]:
    scores = {}
    for game, runs in method.games.items():
        normalized = REFERENCES[game].normalized([run.result["eval_return"] for run in runs])
        scores[game] = GameScore([run.seed for run in runs], normalized, estimate(normalized))
    return scores


def _score(
    method: Method, games: dict[str, GameScore], curves: Mapping[Path, RunCurves]
) -> MethodScore:
    over_games = estimate_over_tasks([game.normalized for game in games.values()])
    atari_5 = None
    if ATARI_5_WEIGHTS.keys() <= games.keys():
        five = [games[game].normalized for game in ATARI_5_WEIGHTS]
        atari_5 = Atari5(*stratified(five, atari_5_of))

    by_steps = by_seconds = no_curve = None
    charted = {game: [curves.get(run.folder) for run in method.games[game]] for game in games}
    if method.training_flaws:
        no_curve = f"in training, {', and '.join(method.training_flaws)}"
    elif uncharted := [game for game, runs in charted.items() if not any(runs)]:
        no_curve = f"no run of {', '.join(uncharted)} has one"
    else:
        by_steps = _band({g: [c.by_steps for c in runs if c] for g, runs in charted.items()})
        by_seconds = _band({g: [c.by_seconds for c in runs if c] for g, runs in charted.items()})
        if by_steps is None or by_seconds is None:
            no_curve = "those of its runs do not overlap"
    return MethodScore(method, games, over_games, atari_5, by_steps, by_seconds, no_curve)


def atari_5_of(*games: np.ndarray, axis: int) -> np.ndarray:
    """10^(sum of w log10(1 + max(h, 0))) - 1, where h is a game's mean over seeds, in percent."""
    means = np.stack([game.mean(axis) for game in games], axis=-1)
    return 10 ** (np.log10(1 + means.clip(min=0)) @ list(ATARI_5_WEIGHTS.values())) - 1


def _band(games: dict[str, list[Curve]]) -> Band | None:
    tasks = [
        [Curve(curve.x, REFERENCES[game].normalized(curve.y)) for curve in curves]
        for game, curves in games.items()
    ]
    return aggregate(*tasks)


def notes_on(comparisons: Sequence[Comparison]) -> list[str]:
    scores = comparisons[0].scores
    notes = [note for score in scores for note in _notes_on_method(score)]

    played = {game for score in scores for game in score.games}
    if any(score.games.keys() != played for score in scores):
        advice = "Use the table of shared games." if len(comparisons) > 1 else "None is in all."
        notes.append(f"the methods have different games, so their IQMs do not compare. {advice}")
        for score in scores:
            if lacking := sorted(played - score.games.keys()):
                notes.append(f"{score.method.group.label} lacks {', '.join(lacking)}.")
    if len({score.seed_range for score in scores}) > 1:
        notes.append("the methods have different numbers of seeds, so they are not equally sure.")
    if len({score.method.protocol for score in scores}) > 1:
        notes.append(
            "the methods are evaluated under different rules, so their scores do not compare. "
            "See sticky, frames and flaws in atari.csv."
        )
    if not scores[0].method.group.is_label_complete:
        notes.append("the methods differ in more settings than their labels name. See atari.csv.")
    return notes


def _notes_on_method(score: MethodScore) -> list[str]:
    label = score.method.group.label
    notes = []
    if flaws := score.method.protocol.flaws:
        notes.append(
            f"* the scores of {label} do not compare with published ones: {', and '.join(flaws)}."
        )
    if single := [name for name, game in score.games.items() if len(game.seeds) == 1]:
        where = "each game" if len(single) == len(score.games) else ", ".join(single)
        notes.append(f"{label} has one seed of {where}, so its IQM over games has no interval.")
    if len(set(score.seed_counts)) > 1:
        notes.append(f"{label} has {score.seed_range} seeds a game. Each game weighs the same.")
    lacking = [game for game in ATARI_5_WEIGHTS if game not in score.games]
    if 0 < len(lacking) < len(ATARI_5_WEIGHTS):
        notes.append(f"{label} has no Atari-5 score, which also needs {', '.join(lacking)}.")
    if score.no_curve:
        notes.append(f"{label} lacks a curve over games: {score.no_curve}.")
    return notes
