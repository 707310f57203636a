"""The ratios that the project aims for, worked out from the suite's records."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlbuffers.report.atari_games import REFERENCES
from rlbuffers.report.atari_scores import ATARI_5_WEIGHTS, atari_5_of

Record = dict[str, Any]

HOST_PEERS = ("SB3", "cpprb", "TorchRL")
_LARGE = 4e6  # bytes of a batch that cross the bus
_NEAR_FLOOR = 1.5
_AGAINST_SB3 = {"pong_dqn": 15, "halfcheetah_sac": 25, "cartpole_dqn": 1.5}
_PLUGIN = {"SAC, HalfCheetah": 10, "TD3, HalfCheetah": 10, "DQN, Pong": 4, "SAC in one file": 15}
_PLUGIN |= {f"{name}, HalfCheetah": 6 for name in ("TQC", "CrossQ", "SAC with gSDE")}
_PLUGIN |= {"QR-DQN, Pong": 4, "SAC with HER, FetchReach": 4}
_ENCODERS = {"BTR's encoder": 1.7, "DrQ-v2's encoder": 1.3}
_AGAINST_SBX = {"SAC, Ant": 3, "TD3, Ant": 3, "SAC, Ant, 32 updates at once": 2}
_MOVING = {"2 small": 1, "8 small": 1.5, "32 small": 1.5}
_MOVING |= {"154 MB, pageable": 4, "154 MB, pinned": 0.77}


class Cell(NamedTuple):
    target: str
    case: str
    value: float
    unit: str
    holds: bool
    at_floor: bool = False  # it holds only because the hardware is the limit

    def __str__(self) -> str:
        digits = 0 if self.value >= 10 else 1 if self.value >= 2 else 2
        text = f"{self.value:.{digits}f}{self.unit}"
        return (
            f"{text} (floor)" if self.at_floor else text if self.holds else f"{text} (**misses**)"
        )


TIMES = "\N{MULTIPLICATION SIGN}"


def cells(record: Record) -> dict[str, Cell]:
    """The targets that one record bears on, by the name of their column."""
    return dict(_cells(record["kind"], record))


def all_cells(records: list[Record]) -> list[Cell]:
    found = [cell for record in records for cell in cells(record).values()]
    pong = [r for r in records if (r["kind"], r["name"]) == ("learning", "pong_dqn")]
    if seconds := [r["seconds to the goal"] for r in pong]:
        found += _median_and_most(f"Pong to 19, of {len(pong)} seeds", seconds, " s", 30, 45)
    goals = (
        ("ant_fasttd3", "3,500", 30),
        ("cheetah_fasttd3", "800", 90),
        ("atari_btr", "400", 150),
        ("humanoid_flashsac", "9,000", 200),
        ("halfcheetah_flashsac", "9,500", 100),
        ("cheetah_drqv2", "570", 300),
        ("cartpole_drqv2", "800", 150),
    )
    for name, goal, most in goals:
        if runs := [r for r in records if (r["kind"], r["name"]) == ("learning", name)]:
            value = statistics.median(run["seconds to the goal"] for run in runs)
            found.append(
                Cell(f"`{name}` to {goal}: {most} s", "median", value, " s", value <= most)
            )
    five = [
        REFERENCES[game].normalized([r["eval_return"] for r in records if r["name"] == game])
        for game in ATARI_5_WEIGHTS
    ]
    if all(map(len, five)):
        score = float(atari_5_of(*five, axis=0))
        found.append(Cell("Atari-5, 300 s a game: 100%", "`atari_btr`", score, "%", score >= 100))
    if held := [r["bytes a step"] for r in records if r["kind"] == "packed-memory"]:
        found += _median_and_most(f"a compressed step, of {len(held)} games", held, " B", 900, 3000)
    return found


def _median_and_most(title: str, values: list[float], unit: str, *limits: int) -> list[Cell]:
    found = {"median": statistics.median(values), "most": max(values)}
    return [
        Cell(f"{title}, {name}: {limit:,}{unit}", name, value, unit, value <= limit)
        for (name, value), limit in zip(found.items(), limits, strict=True)
    ]


def fastest_peer(record: Record) -> float:
    names = (*HOST_PEERS, "TorchRL on the GPU", "cpprb, stack_compress", "TorchRL, zlib")
    return min(figure.median for name, figure in record["figures"].items() if name in names)


def _cells(kind: str, record: Record) -> Iterator[tuple[str, Cell]]:
    took = {name: figure.median for name, figure in record.get("figures", {}).items()}
    about = (record.get(key) for key in ("name", "storage", "batch", "envs"))
    case = " ".join(f"{part:,}" if isinstance(part, int) else part for part in about if part)

    def gain(target: str, value: float, least: float, near_floor: bool = False) -> Cell:
        holds = value >= least
        title = f"{target}: {least}{TIMES}"
        return Cell(title, case, value, TIMES, holds or near_floor, near_floor and not holds)

    def at_most(target: str, ratio: float, most: float) -> Cell:
        return Cell(f"{target}, time at most: {most}{TIMES}", case, ratio, TIMES, ratio <= most)

    if kind in ("pinned", "device"):
        large = record["bytes"] >= _LARGE
        small = 5 if case == "HalfCheetah 256" else 4
        goals = (3, 8) if kind == "device" else (10 if large else small, 10)
        for how, end, least in zip(("eager", "captured"), ("", ", captured"), goals, strict=True):
            ours, floor = took[kind + end], took["bare gather" + end]
            ratio = fastest_peer(record) / ours
            yield f"gain{end}", gain(f"`{kind}`, {how}", ratio, least, ours <= _NEAR_FLOOR * floor)
        if kind == "pinned" and large:
            share = 100 * took["copy"] / took["pinned, captured"]
            least = 85 if record["name"] == "Atari" else 50
            title = f"`pinned`, captured, of a copy's speed: {least}%"
            yield "of the copy", Cell(title, case, share, "%", share >= least)
    elif kind == "cpu":
        least = 2 if record["name"].startswith("colour") else 1.5
        yield "gain", gain("on the CPU", fastest_peer(record) / took["ours"], least)
    elif kind == "add" and record["envs"] <= 32:
        slowest = max(time for name, time in took.items() if name not in HOST_PEERS)
        yield "least gain", gain("`add` against cpprb", took["cpprb"] / slowest, 1)
    elif kind == "scale":
        for end in ("", ", captured")[: len(took) // 2]:
            cell = at_most("ten times the rows", took["large" + end] / took["small" + end], 1.5)
            yield f"ratio{end}", cell._replace(case=case + end)
    elif kind == "samplers":
        for name, time in took.items():
            base = took["uniform, captured" if name.endswith("captured") else "uniform"]
            if name.startswith("ByEpisode") or (name.startswith("own") and "captured" in name):
                most = 1.5 if name.startswith("ByEpisode") else 2.5
                yield f"{name}: ratio", at_most(f"sampler: {name}", time / base, most)
    elif kind == "extend":
        slowest = max(time for name, time in took.items() if name != "cpprb")
        least = 1 if record["name"] == "Atari" else 3
        cell = gain(f"`extend`, {record['name']}", took["cpprb"] / slowest, least)
        yield "least gain", cell._replace(case=f"{record['steps']:,} steps")
    elif kind == "actors":
        yield "gain", gain("actors against lock-step", took["actors"] / took["lock-step"], 2)
    elif kind == "epoch":
        yield "gain", gain("`epoch`", took["TorchRL"] / took["ours"], 3)
    elif kind == "sequences" and record["storage"] == "pinned":
        for end in ("", ", captured"):
            yield f"gain{end}", gain(f"sequences{end}", took["TorchRL"] / took["ours" + end], 8)
    elif kind == "packed-sample" and record["storage"] == "pinned":
        ours, raw = took["packed, captured"], took["raw, captured"]
        yield "gain", gain("compressed, `pinned`, captured", fastest_peer(record) / ours, 50)
        yield "over raw", gain("compressed, against our raw frames", raw / ours, 4)
    elif kind == "packed-sample":
        yield "ratio", at_most("compressed, on the CPU", took["packed"] / took["raw"], 1.2)
    elif kind == "packed-add":
        yield "ratio", at_most("compressed, `add`", took["packed"] / took["raw"], 1.5)
    elif kind in ("simulator-add", "simulator-sample"):
        peer = min(time for name, time in took.items() if not name.startswith("ours"))
        adds = kind == "simulator-add"
        title, least = ("`add` on the GPU", 1) if adds else ("a draw of 32,768 on the GPU", 2)
        yield "gain", gain(title, peer / took["ours"], least)
        if "ours, captured" in took:
            yield "gain, captured", gain(f"{title}, captured", peer / took["ours, captured"], 3)
    elif kind == "simulator-memory":
        least = {"float32": 1.65, "float16": 2.5}[record["name"]]
        yield "gain", gain(f"bytes against FastTD3's, {case}", record["times less"], least)
    elif kind == "disk" and "TorchRL" in took:
        yield "gain", gain("`disk`, out of the page cache", took["TorchRL"] / took["ours"], 2)
    elif kind == "training":
        least = _AGAINST_SB3[record["name"]]
        yield "gain", gain(f"`{record['name']}` against SB3", took["ours"] / took["SB3"], least)
    elif kind == "plugin":
        least = _PLUGIN.get(record["name"], 1) if record["device"] == "cuda" else 1
        for end in ("", ", compiled"):
            if {"plain", "ours" + end} <= took.keys():
                title = f"{case} on {record['device']}{end}"
                yield f"gain{end}", gain(title, took["ours" + end] / took["plain"], least)
            if {"SBX", "ours" + end} <= took.keys():
                ratio = took["ours" + end] / took["SBX"]
                yield f"gain over SBX{end}", gain(f"{case}{end}, against SBX", ratio, 2)
    elif kind == "update" and record["device"] == "cuda" and "compiled" in took:
        for peer, least in (("captured", 2), ("by hand", 1)):
            if times := [time for name, time in took.items() if name.startswith(peer)]:
                cell = gain(
                    f"a compiled update against one {peer}", min(times) / took["compiled"], least
                )
                yield f"gain over {peer}", cell._replace(case=record["precision"])
    elif kind == "encoder" and {"torch, compiled", "ours, compiled"} <= took.keys():
        if least := _ENCODERS.get(name := record["name"]):
            ratio = took["torch, compiled"] / took["ours, compiled"]
            yield "gain", gain(f"{name} against torch's, compiled", ratio, least)
    elif kind == "whole-update" and case == "atari_btr" and {"eager, float32", "ours"} <= set(took):
        ratio = took["eager, float32"] / took["ours"]
        yield "gain", gain("BTR's update against eager float32", ratio, 6)
    elif kind == "sbx" and record["device"] == "cuda" and {"SBX", "ours, compiled"} <= took.keys():
        ratio = took["ours, compiled"] / took["SBX"]
        yield "gain over SBX", gain(f"{case}, compiled, against SBX", ratio, _AGAINST_SBX[case])
    elif kind == "compile" and record["device"] == "cuda":
        seconds = record["second start"]
        title = "compiling at a second start: 10 s"
        yield "second start", Cell(title, case, seconds, " s", seconds <= 10)
    elif kind == "plugin-learning":
        score = record["eval_return"]
        yield "return", Cell("our SAC for SB3: a return of 5,000", case, score, "", score >= 5000)
    elif kind == "moving":
        for way in ("transfer", "Arena"):
            yield (
                f"{way}'s gain",
                gain(f"`{way}`, {case}", took["torch"] / took[way], _MOVING[case]),
            )
    elif kind == "layers":
        yield "ratio", at_most("eager layers", took["ours"] / took["torch"], 1.1)
    elif kind == "first-step":
        more = (took["ours"] - took["torch"]) / 1e6
        yield (
            "longer by",
            Cell("their first step, longer by at most: 3 s", case, more, " s", more <= 3),
        )
    elif kind == "start-up":
        seconds = record["seconds"]
        yield "seconds", Cell("Pong's start-up: 12 s", case, seconds, " s", seconds <= 12)
    elif kind == "offline":
        share = took["percent"]
        yield "percent", Cell("TD3+BC, of its data's return: 90%", case, share, "%", share >= 90)
    elif kind == "demonstrations":
        share, title = took["percent"], "steps with demonstrations, at most: 50%"
        yield "percent", Cell(title, case, share, "%", share <= 50)
