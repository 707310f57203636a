"""The suite's charts: `speed.png`, `learning.png` and `minutes.png`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness.targets import TIMES, Record, fastest_peer
from rlbuffers.report.curves import Curve, aggregate
from rlbuffers.report.figure import draw_band

_PANELS = {
    "pinned": "From pinned memory to the GPU",
    "device": "Within the GPU",
    "cpu": "On the CPU",
}
_COLOURS = ("#56b4e9", "#0b4f8a")
_COLUMNS = 3
# Each task's title, and the minutes and scores of its paper's run. The times are the authors', on
# their machines, except FlashSAC's: its code made 84 steps a second on an H100.
_PUBLISHED = {
    "atari_btr": ("Breakout, BTR", [(29, 281), (72, 478)]),
    "humanoid_flashsac": ("Humanoid, FlashSAC", [(20, 6138), (40, 9640), (60, 10570)]),
    "cheetah_drqv2": ("Cheetah from pixels, DrQ-v2", [(83, 603)]),
}


def draw(records: list[Record], folder: Path) -> None:
    panels = {kind: [r for r in records if r["kind"] == kind] for kind in _PANELS}
    if panels := {kind: found for kind, found in panels.items() if found}:
        labels = list(dict.fromkeys(_label(r) for found in panels.values() for r in found))
        height = 1.5 + 0.25 * len(labels)
        figure = Figure((2 + 2.7 * len(panels), height), layout="constrained")
        for axes, kind in zip(_panels(figure, len(panels), sharey=True), panels, strict=True):
            _gains(axes, kind, panels[kind], labels)
        figure.axes[0].set_yticks(range(len(labels)), labels)
        figure.axes[0].invert_yaxis()
        if len(panels) > 1:
            key = figure.axes[0].get_legend_handles_labels()
            figure.legend(*key, loc="outside lower center", ncols=2, frameon=False, fontsize=8)
        title = "sample(): times as fast as the best of SB3, cpprb and TorchRL"
        figure.suptitle(title, size=11, wrap=True)
        figure.savefig(folder / "speed.png", dpi=110)

    runs = [record for record in records if record["kind"] == "learning"]
    _by_experiment(_curves, runs, folder / "learning.png")
    with_paper = [run for run in runs if run["name"] in _PUBLISHED]
    _by_experiment(_against_minutes, with_paper, folder / "minutes.png")


def _by_experiment(
    draw_panel: Callable[[Any, str, list[Record]], None], runs: list[Record], path: Path
) -> None:
    if names := list(dict.fromkeys(run["name"] for run in runs)):
        rows = math.ceil(len(names) / _COLUMNS)
        figure = Figure((3.3 * min(len(names), _COLUMNS), 2.8 * rows), layout="constrained")
        for axes, name in zip(_panels(figure, len(names)), names, strict=True):
            draw_panel(axes, name, [run for run in runs if run["name"] == name])
        figure.savefig(path, dpi=110)


def _panels(figure: Figure, count: int, **options: Any) -> Any:
    shape = math.ceil(count / _COLUMNS), min(count, _COLUMNS)
    panels = figure.subplots(*shape, squeeze=False, **options).ravel()
    for axes in panels[count:]:
        axes.remove()
    for axes in panels[:count]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    return panels[:count]


def _label(record: Record) -> str:
    return f"{record['name']}, batch {record['batch']:,}"


def _gains(axes: Any, kind: str, records: list[Record], labels: list[str]) -> None:
    bars = (
        {"eager": "ours"} if kind == "cpu" else {"eager": kind, "CUDA graph": f"{kind}, captured"}
    )
    for i, (label, name) in enumerate(bars.items()):
        gains = [fastest_peer(record) / record["figures"][name].median for record in records]
        places = [labels.index(_label(r)) + 0.42 * (i - (len(bars) - 1) / 2) for r in records]
        drawn = axes.barh(places, gains, 0.42, color=_COLOURS[i], label=label)
        axes.bar_label(
            drawn, [f"{gain:.{int(gain < 10)}f}{TIMES}" for gain in gains], padding=2, size=6.5
        )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_title(_PANELS[kind], size=9)
    axes.margins(x=0.15, y=0.01)


def _curves(axes: Any, name: str, runs: list[Record]) -> None:
    if band := aggregate([Curve(*np.array(run["curve"]).T) for run in runs]):
        draw_band(axes, band)
    about = "1 seed" if len(runs) == 1 else f"IQM of {len(runs)} seeds, 95% interval"
    axes.set_title(f"{name}\n{about}", size=9)
    axes.set_xlabel("environment steps", size=8)
    axes.set_ylabel("training return", size=8)


def _against_minutes(axes: Any, name: str, runs: list[Record]) -> None:
    title, published = _PUBLISHED[name]
    for run in runs:
        _, seconds, scores = np.array(run["evaluations"]).T
        label = "rlbuffers, each seed" if run is runs[0] else None
        axes.plot(seconds / 60, scores, color=_COLOURS[1], label=label)
    axes.plot(*np.array(published).T, "o--", color="grey", label="published")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(title, size=9)
    axes.set_xlabel("minutes of training", size=8)
    axes.set_ylabel("score", size=8)
    axes.legend(frameon=False, fontsize=8, loc="lower right")
