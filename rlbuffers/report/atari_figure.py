"""Draws the Atari scores: over games, at the end and during training, and by game."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from rlbuffers.report.atari_games import SOURCE
from rlbuffers.report.atari_scores import Atari5, Comparison, MethodScore
from rlbuffers.report.estimates import Estimate
from rlbuffers.report.figure import add_legend, draw_band, finish_curves, style_of

_UNIT = "human-normalised score (%)"


def atari_figure(comparisons: Sequence[Comparison]) -> Figure:
    own = comparisons[0].scores
    games = sorted({game for score in own for game in score.games})
    legend_lines = sum(_label(score).count("\n") + 1 for score in own)
    heights = [4.6 + 0.2 * (len(own) + legend_lines)] * len(comparisons)
    heights.append(1.2 + len(games) * min(0.15 + 0.06 * len(own), 0.8))
    figure = Figure((9, sum(heights)), dpi=130, layout="constrained")
    *rows, last = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for row, comparison in zip(rows, comparisons, strict=True):
        _draw_comparison(row, comparison)
    _draw_games(last, own, games)
    return figure


def _draw_comparison(row: SubFigure, comparison: Comparison) -> None:
    scores = comparison.scores
    row.suptitle(f"Over {comparison.over}, with 95% stratified bootstrap intervals", size=11)
    axes = row.subplots(2, 2, height_ratios=[0.4 + 0.2 * len(scores), 2.4])
    (iqm, atari_5), (by_steps, by_seconds) = axes
    by_seconds.sharey(by_steps)
    by_steps.set(xlabel="environment steps", ylabel="IQM of training scores (%)")
    by_seconds.set(xlabel="seconds of training")
    handles = []
    for index, score in enumerate(scores):
        _draw_point(iqm, score.over_games, index, index)
        if score.atari_5:
            _draw_point(atari_5, score.atari_5, index, index)
        if score.by_steps:
            draw_band(by_steps, score.by_steps, index)
        if score.by_seconds:
            draw_band(by_seconds, score.by_seconds, index)
        color, style = style_of(index)
        handles.append(Line2D([], [], color=color, linestyle=style, marker="o"))
    for points, name in ((iqm, "final IQM"), (atari_5, "Atari-5")):
        points.set(xlabel=f"{name}, {_UNIT}", yticks=[], ylim=(len(scores) - 0.5, -0.5))
        points.spines[["top", "right", "left"]].set_visible(False)
        points.grid(alpha=0.3)
        points.set_visible(bool(points.lines))
    finish_curves(by_steps)
    finish_curves(by_seconds)
    add_legend(row, handles, [_label(score) for score in scores])


def _draw_games(row: SubFigure, scores: Sequence[MethodScore], games: list[str]) -> None:
    row.suptitle("By game: interquartile mean over seeds, with 95% bootstrap intervals", size=11)
    row.supxlabel(f"Random and human scores are from {SOURCE}.", size=8)
    axes = row.subplots()
    # Some games go to many thousands of percent.
    axes.set_xscale("symlog", linthresh=100, linscale=2)
    axes.xaxis.set_major_formatter("{x:g}")
    for index, score in enumerate(scores):
        offset = 0.7 * ((index + 0.5) / len(scores) - 0.5)
        for name, game in score.games.items():
            _draw_point(axes, game.over_seeds, games.index(name) + offset, index)
    for level in (0, 100):
        axes.axvline(level, color="grey", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(games)), games, size=9)
    axes.set(xlabel=f"{_UNIT}, logarithmic beyond 100", ylim=(len(games) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def _draw_point(axes: Axes, point: Estimate | Atari5, y: float, index: int) -> None:
    value, low, high = point
    color, style = style_of(index)
    axes.plot(value, y, "o", color=color, markersize=4)
    if low is not None and high is not None:
        axes.plot([low, high], [y, y], color=color, linestyle=style)


def _label(score: MethodScore) -> str:
    protocol = score.method.protocol
    about = f"games: {len(score.games)}, seeds: {score.seed_range}, sticky: {protocol.sticky:g}"
    if score.over_games.low is None:
        about += ", no interval"
    flaws = f" * {'; '.join(protocol.flaws)}" if protocol.flaws else ""
    label = f"{score.method.group.label} ({about}){flaws}"
    return textwrap.fill(label, 100, break_on_hyphens=False)
