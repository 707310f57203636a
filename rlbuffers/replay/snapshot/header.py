"""The header of a snapshot: a buffer's settings as JSON. docs/resuming.md has the format."""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.checks import whole_number
from rlbuffers.memory.field import Field, type_name
from rlbuffers.memory.nest import Nest, named_fields
from rlbuffers.replay.layout.chunk import Received
from rlbuffers.replay.layout.schema import Schema, without
from rlbuffers.replay.samplers import (
    ByEpisode,
    LossAdjusted,
    Prioritized,
    arguments_of,
    has_min_priority,
    normalizes_batch,
)
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.store.storage import Storage

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
_MOST_ORIGINS = 1 << 16  # that fit; without them, only `full` and the choice of a ring can differ

_SAMPLERS = {"Prioritized": Prioritized, "LossAdjusted": LossAdjusted, "ByEpisode": ByEpisode}

# What a snapshot can hold beyond format 1. A new feature also needs a row in docs/resuming.md, and
# a fixture, which tests/released/features.py writes. Files hold these names, so they must stay.
FEATURES: dict[str, Callable[[Settings], bool]] = {
    "agents": lambda settings: settings.agents is not None,
    "by_episode": lambda settings: settings.by_episode,
    "discount": lambda settings: settings.schema.discount is not None,
    "own_sampler": lambda settings: settings.own_sampler is not None,
    "compress": lambda settings: any(leaf.field.compress for leaf in settings.schema.all_leaves),
    "finite": lambda settings: any(
        field.finite for _, field in named_fields(settings.schema.fields, "")
    ),
    "min_priority": lambda settings: has_min_priority(settings.priorities),
    "missing_final": lambda settings: settings.missing_final != "raise",
    "normalize_batch": lambda settings: normalizes_batch(settings.sampler),
    "on_bad_step": lambda settings: settings.on_bad_step != "raise",
}


class Header(NamedTuple):
    settings: Settings  # without a `relabel` or a user's sampler, whose code is not stored
    relabel: dict[str, Any] | None  # the other arguments of the `Hindsight`
    used_rows: int
    transitions: int
    dropped: int
    origins: np.ndarray  # of each ring
    chunks: list[list[int]]  # as `Received.as_lists` gives them
    task: str | None  # the trainer's text, in a record of episodes


def encode(settings: Settings, storage: Storage, task: str | None = None) -> bytes:
    index = storage.index
    sampler, relabel = ByEpisode() if settings.by_episode else settings.priorities, settings.relabel
    header: dict[str, Any] = {
        "capacity": settings.capacity,
        "num_envs": settings.num_envs,
        "n_step": settings.n_step,
        "gamma": settings.gamma,
        "autoreset": settings.autoreset,
        "sampler": sampler and {"kind": _kind(sampler), **arguments_of(sampler)},
        "relabel": relabel and {"strategy": relabel.strategy, "ratio": relabel.ratio},
        "fields": _encode_nest(settings.schema.fields),
        "row": _row_layout(settings.schema),
        "used_rows": index.used_rows(),
        "transitions": len(index),
    }
    if index.rings["origin"].any() and index.envs <= _MOST_ORIGINS:
        header["origins"] = index.rings["origin"].tolist()
    if chunks := storage.received.as_lists():
        header["chunks"] = chunks
    if task:
        header["task"] = task
    if used := features_used_by(settings):
        header["features"] = used
    for name in ("missing_final", "agents", "own_sampler"):
        if name in used:
            header[name] = getattr(settings, name)
    if "on_bad_step" in used:
        header |= {
            "on_bad_step": settings.on_bad_step,
            "dropped": int(index.rings["dropped"].sum()),
        }
    data = json.dumps(header).encode()
    if len(data) > MAX_BYTES or _depth(data) > MAX_DEPTH:
        raise ValueError("This buffer's fields are too many, or nested too deeply, to be saved.")
    return data


def decode(data: bytes) -> Header:
    """Raises `ValueError` on anything that `encode` could not have written."""
    if _depth(data) > MAX_DEPTH:
        raise ValueError(f"its header is nested deeper than the limit of {MAX_DEPTH}")
    try:
        header = json.loads(data)
        _require_known(listed := header.get("features", []))
        schema, sampler = Schema(_decode_nest(header["fields"])), header["sampler"]
        if header["row"] != _row_layout(schema):
            raise ValueError("its rows are not laid out as its fields require")
        settings = Settings(
            schema,
            header["capacity"],
            num_envs=header["num_envs"],
            n_step=header["n_step"],
            gamma=header["gamma"],
            autoreset=header["autoreset"],
            sampler=None if sampler is None else _SAMPLERS[sampler.pop("kind")](**sampler),
            relabel=None,
            missing_final=header.get("missing_final", "raise"),
            on_bad_step=header.get("on_bad_step", "raise"),
            agents=header.get("agents"),
            own_sampler=header.get("own_sampler"),
        )
        if listed != (used := features_used_by(settings)):
            raise ValueError(f"its header lists the features {listed}, but uses {used}")
        used_rows = whole_number(header["used_rows"], "used_rows", 0)
        transitions = whole_number(header["transitions"], "transitions", 0)
        if (dropped := whole_number(header.get("dropped", 0), "dropped", 0)) >= 2**56:
            raise ValueError("its count of dropped steps is impossible")
        origins = np.array(header.get("origins", [0]), np.int64)
        if origins.shape not in ((1,), (settings.envs,)):
            raise ValueError("its origins do not match its rings")
        chunks = Received.from_lists(header.get("chunks", [])).as_lists()
        if not isinstance(task := header.get("task"), str | None):
            raise ValueError("its task is no text")
        counts = used_rows, transitions, dropped
        return Header(settings, header["relabel"], *counts, origins, chunks, task)
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"its header is malformed ({type(error).__name__}: {error})") from None


def features_used_by(settings: Settings) -> list[str]:
    return sorted(name for name, is_used in FEATURES.items() if is_used(settings))


def format_version(settings: Settings) -> int:
    """The lowest version that can hold the buffer, so that earlier releases can read it."""
    return 2 if features_used_by(settings) else 1


def _require_known(names: list[str]) -> None:
    if unknown := [name for name in names if name not in FEATURES]:
        raise ValueError(
            f"it uses features that this release lacks: {', '.join(map(repr, unknown))}. "
            f"Upgrade rlbuffers"
        )


def differences(saved: Settings, here: Settings) -> list[str]:
    """What keeps a snapshot from going into a buffer."""
    theirs, ours = _fixed_settings(saved), _fixed_settings(here)
    found = [
        f"{name} is {theirs.get(name, 'missing')} there and {ours.get(name, 'missing')} here"
        for name in theirs | ours
        if theirs.get(name) != ours.get(name)
    ]
    if not found and _row_layout(saved.schema) != _row_layout(here.schema):
        found.append("the fields are in another order")
    return found


def _fixed_settings(settings: Settings) -> dict[str, Any]:
    """The settings that cannot change once a buffer is built, with each leaf by name."""
    fields, sampler = without(settings.schema.fields, "compress", "finite"), settings.priorities
    leaves = (leaf for name, nest in fields.items() for leaf in named_fields(nest, name))
    fixed = sampler and {k: v for k, v in arguments_of(sampler).items() if k != "beta"}
    return {
        **dict(leaves),
        "capacity": settings.capacity,
        "num_envs": settings.num_envs,
        "autoreset": settings.autoreset,
        "agents": settings.agents,
        "sampler": sampler and f"{_kind(sampler)}{fixed}",
    }


def _kind(sampler: Any) -> str:
    return next(name for name, kind in _SAMPLERS.items() if isinstance(sampler, kind))


def _row_layout(schema: Schema) -> dict[str, Any]:
    offsets = [[leaf.name, leaf.offset] for leaf in schema.all_leaves]
    return {"bytes": schema.row_bytes, "offsets": offsets}


def _encode_nest(nest: Nest) -> dict[str, Any]:
    if isinstance(nest, Field):
        field = {
            "shape": nest.shape,
            "dtype": type_name(nest.dtype),
            "store": type_name(nest.store),
            "overflow": nest.overflow,
            "stack": nest.stack,
            "stack_axis": nest.stack_axis,
        }
        switches = {name: True for name in ("compress", "finite") if getattr(nest, name)}
        return {"field": field | switches}
    if isinstance(nest, Mapping):
        return {"dict": [[key, _encode_nest(part)] for key, part in nest.items()]}
    return {"tuple": [_encode_nest(part) for part in nest]}


def _decode_nest(node: dict[str, Any]) -> Any:
    if "field" in node:
        return Field(**node["field"])
    if "dict" in node:
        return {key: _decode_nest(part) for key, part in node["dict"]}
    return tuple(_decode_nest(part) for part in node["tuple"])


def _depth(data: bytes) -> int:
    """The depth of the JSON's brackets, found without the parser, which recurses."""
    # An unclosed string runs to the end, so that no byte is looked at twice.
    brackets = re.sub(rb'"(?:[^"\\]|\\.?)*+"?|[^][{}"]+', b"", data, flags=re.DOTALL)
    return max(itertools.accumulate(1 if byte in b"[{" else -1 for byte in brackets), default=0)
