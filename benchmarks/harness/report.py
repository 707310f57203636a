"""The suite's records as Markdown tables."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.harness import targets
from benchmarks.harness.targets import TIMES, Record
from benchmarks.harness.timing import Figure, table

_TITLES = {
    "pinned": "Sampling from the host to the GPU, in microseconds",
    "device": "Sampling within the GPU, in microseconds",
    "cpu": "Sampling on the CPU, in microseconds",
    "scale": "Sampling from ten times the rows, in microseconds",
    "priorities": "A prioritised draw and update, in microseconds",
    "samplers": "Other samplers beside the uniform draw, in microseconds",
    "epoch": "A batch of an epoch, in microseconds",
    "sequences": "16 sequences of 64 frames, in microseconds",
    "add": "One add, in microseconds",
    "bulk": "A bulk load, in microseconds",
    "extend": "Taking one actor's chunk, in microseconds",
    "torchrl": "The TorchRL adapter's extend, in microseconds",
    "actors": "Steps a second while learning, in lock-step and with actors",
    "packed-memory": "Resident bytes with compression, after the rings were lapped twice",
    "peer-memory": "Resident bytes for each step in other libraries' compressed storages",
    "packed-sample": "Sampling frames of games, in microseconds",
    "packed-add": "One add of 32 games, in microseconds",
    "simulator-add": "One add of CUDA tensors, in microseconds",
    "simulator-sample": "A large draw within the GPU, in microseconds",
    "simulator-memory": "Bytes for each step, against FastTD3's layout",
    "disk": "Sampling from a disk, in microseconds",
    "plugin": "With one import or two lines changed: steps a second",
    "update": "An update alone, in microseconds",
    "encoder": "An encoder's forward and backward pass, in microseconds",
    "whole-update": "A draw, an update and its priorities, in microseconds",
    "sbx": "Against SBX: steps a second",
    "plugin-learning": "Learning with our classes for SB3",
    "moving": "Moving tensors to the GPU, in microseconds",
    "layers": "An eager training step after `replace_layers`, in microseconds",
    "first-step": "The first such step, with a warm plan cache, in microseconds",
    "training": "Steps a second while learning",
    "compile": "The trainer with `compile=true`: steps a second, and seconds of compiling",
    "ablation": "What each part buys on Pong: steps a second, and microseconds of a step",
    "learning": "Learning",
    "offline": "Returns of recorded episodes, and of what is learned from them offline",
    "demonstrations": "Steps until SAC solves a task, without and with recorded episodes",
}
_LABELS = ("name", "storage", "device", "precision", "batch", "envs", "capacity", "steps", "seed")
_LABELS += ("bytes a step", "GB", "seconds to fill")


def read(path: Path) -> list[Record]:
    records = json.loads(path.read_text())
    for record in records:
        record["figures"] = {k: Figure(*v) for k, v in record.get("figures", {}).items()}
    return records


def markdown(records: list[Record]) -> str:
    machines = sorted({record["machine"] for record in records})
    sizes = sorted({f"{r['name']} {r['rows']:,}" for r in records if "rows" in r})
    text = ["# Benchmarks", f"Measured on: {'; '.join(machines)}."]
    text += [f"Rows in a buffer: {'; '.join(sizes)}."] if sizes else []
    if summary := _summary(records):
        text += ["## Targets", table(summary)]
        text += ['"floor" marks a cell that holds by being within 1.5 times a bare gather.']
    for kind, title in _TITLES.items():
        if rows := [_row(record) for record in records if record["kind"] == kind]:
            text += [f"## {title}", table(rows)]
    return "\n\n".join(text) + "\n"


def show(records: Iterable[Record]) -> None:
    """Prints each record's row as it comes, a line for each column."""
    for record in records:
        lines = [f"  {column}: {value}" for column, value in _row(record).items()]
        print("", _TITLES[record["kind"]], *lines, sep="\n", flush=True)


def _summary(records: list[Record]) -> list[dict[str, Any]]:
    cells, rows = targets.all_cells(records), []
    for target in dict.fromkeys(cell.target for cell in cells):
        mine = sorted((c for c in cells if c.target == target), key=lambda cell: cell.value)
        ends = (str(c._replace(holds=True, at_floor=False)) for c in (mine[0], mine[-1]))
        held = f"{sum(cell.holds for cell in mine)} of {len(mine)}"
        if at_floor := sum(cell.at_floor for cell in mine):
            held += f", {at_floor} at the floor"
        misses = "; ".join(cell.case for cell in mine if not cell.holds)
        measured = " to ".join(dict.fromkeys(ends))
        rows.append({"target": target, "measured": measured, "holds in": held, "misses": misses})
    return rows


def _row(record: Record) -> dict[str, Any]:
    row = {key: record[key] for key in _LABELS if key in record}
    row = {key: f"{value:,}" if isinstance(value, int) else value for key, value in row.items()}
    row |= record["figures"] | record.get("left out", {})
    if record["kind"] == "compile":
        ratio = record["figures"]["compiled"].median / record["figures"]["not compiled"].median
        row["gain"] = f"{ratio:.2f}{TIMES}"
        row |= {start: f"{record[start]:.1f} s" for start in ("first start", "second start")}
    row |= targets.cells(record)
    if warm_up := record.get("warm-up"):
        seconds = (f"{side} {seconds:.1f}" for side, seconds in warm_up.items())
        row["seconds of warming up and compiling"] = "; ".join(seconds)
    if record["kind"] == "priorities" and set(record["figures"]) - {"ours", "ours, captured"}:
        for end in ("", ", captured"):
            if ours := record["figures"].get("ours" + end):
                row["gain" + end] = f"{targets.fastest_peer(record) / ours.median:.1f}{TIMES}"
    if record["kind"] == "learning":
        row["steps"] = f"{record['env_steps']:,}"
        row["training return, last quarter"] = f"{record['last_quarter']:,.1f}"
        keys = ("eval_return", "seconds of training", "seconds to the goal", "other seconds")
        row |= {key: f"{record[key]:,.1f}" for key in keys if key in record}
    return row
