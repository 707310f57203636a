"""Draws learning curves."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from matplotlib.typing import LineStyleType

from rlbuffers.report.curves import Band
from rlbuffers.report.summary import Summary
from rlbuffers.training.config.roles import as_text

_COLORS = 10
_LINE_STYLES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")


def style_of(index: int) -> tuple[str, LineStyleType]:
    """Returns the colour and the line style of group number `index`."""
    return f"C{index % _COLORS}", _LINE_STYLES[index // _COLORS % len(_LINE_STYLES)]


def draw_band(axes: Axes, band: Band, index: int = 0) -> Line2D:
    """The IQM as a line, and its interval as a shade, in the style of group number `index`."""
    color, style = style_of(index)
    marker = "o" if len(band.x) == 1 else ""
    (line,) = axes.plot(band.x, band.y.iqm, color=color, linestyle=style, marker=marker)
    if band.y.low is not None and band.y.high is not None:
        axes.fill_between(band.x, band.y.low, band.y.high, color=color, alpha=0.2, linewidth=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if band.x[-1] >= 1000 else "{x:g}")
    return line


def finish_curves(axes: Axes) -> None:
    """Styles axes whose bands are drawn, or says that they have none."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    if not axes.lines:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "no curve", ha="center", transform=axes.transAxes)


def add_legend(row: SubFigure, handles: Sequence[Line2D], labels: Sequence[str]) -> None:
    # Given to `legend`, a label would be read as TeX between two $, and hidden after a _.
    legend = row.legend(handles, [""] * len(handles), loc="outside lower center", frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, size=9)


def curves_figure(summaries: Sequence[Summary]) -> Figure:
    """A row for each environment, since returns of different ones share no scale.

    Offline runs have rows of their own, since their curves are of evaluations by updates.
    """
    by_env = dict[tuple[str, bool], list[Summary]]()
    for summary in summaries:
        run = summary.group.runs[0]
        env_id = as_text(run.config["env"].get("id"))
        by_env.setdefault((env_id, run.is_offline), []).append(summary)
    legend_lines = [sum(_label(s).count("\n") + 1 for s in row) for row in by_env.values()]
    heights = [3.4 + 0.2 * lines for lines in legend_lines]
    figure = Figure((9, sum(heights)), dpi=130, layout="constrained")
    rows = figure.subfigures(len(by_env), squeeze=False, height_ratios=heights)[:, 0]

    for row, ((env_id, is_offline), members) in zip(rows, by_env.items(), strict=True):
        by_steps, by_seconds = row.subplots(1, 2, sharey=True)
        if is_offline:
            by_steps.set(xlabel="updates, offline", ylabel="evaluation return")
        else:
            by_steps.set(xlabel="environment steps", ylabel="training return")
        by_seconds.set(xlabel="seconds of training")
        handles = []
        for index, summary in enumerate(members):
            handle = Line2D([], [], linestyle="")
            for axes, band in ((by_steps, summary.by_steps), (by_seconds, summary.by_seconds)):
                if band is not None:
                    handle = draw_band(axes, band, index)
            handles.append(handle)
        finish_curves(by_steps)
        finish_curves(by_seconds)

        title = f"{env_id}: interquartile mean over seeds, with 95% bootstrap intervals"
        row.suptitle(title, size=11, parse_math=False)
        add_legend(row, handles, [_label(summary) for summary in members])
    return figure


def _label(summary: Summary) -> str:
    if summary.by_steps is None and summary.by_seconds is None:
        about = "no curve"
    else:
        count = len(summary.run_curves)
        about = "1 seed, no interval" if count == 1 else f"{count} seeds"
    return textwrap.fill(f"{summary.group.label} ({about})", 100, break_on_hyphens=False)
