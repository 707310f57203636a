"""The header of a snapshot: a buffer's settings as JSON. docs/resuming.md has the format."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rlbuffers.checks import real_number, whole_number
from rlbuffers.memory.field import Field, type_name
from rlbuffers.memory.nest import Nest, named_fields
from rlbuffers.replay.core import Core
from rlbuffers.replay.samplers import LossAdjusted, Prioritized
from rlbuffers.replay.schema import Schema

MAX_BYTES = 1 << 20
MAX_DEPTH = 64

_SAMPLERS = {"Prioritized": Prioritized, "LossAdjusted": LossAdjusted}


class Header(NamedTuple):
    schema: Schema
    capacity: int
    options: dict[str, Any]  # for the constructor
    relabel: dict[str, Any] | None
    used_rows: int
    transitions: int

    @property
    def envs(self) -> int:
        return self.options["num_envs"] or 1

    @property
    def ring(self) -> int:
        return self.capacity // self.envs


def encode(buffer: Core, used_rows: int) -> bytes:
    sampler, relabel = buffer.sampler, buffer.relabel
    header = {
        "capacity": buffer.capacity,
        "num_envs": buffer.num_envs,
        "n_step": buffer.n_step,
        "gamma": buffer.gamma,
        "autoreset": buffer.autoreset,
        "sampler": sampler and {"kind": _kind(sampler), **sampler._arguments()},
        "relabel": relabel and {"strategy": relabel.strategy, "ratio": relabel.ratio},
        "fields": _encode_nest(buffer.fields),
        "row": _row_layout(buffer._schema),
        "used_rows": used_rows,
        "transitions": len(buffer),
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
        schema, sampler = Schema(_decode_nest(header["fields"])), header["sampler"]
        if header["row"] != _row_layout(schema):
            raise ValueError("its rows are not laid out as its fields require")
        envs = header["num_envs"]
        options = {
            "num_envs": None if envs is None else whole_number(envs, "num_envs", 1),
            "n_step": whole_number(header["n_step"], "n_step", 1),
            "gamma": real_number(header["gamma"], "gamma", 0, 1),
            "autoreset": header["autoreset"],
            "sampler": None if sampler is None else _SAMPLERS[sampler.pop("kind")](**sampler),
        }
        capacity = whole_number(header["capacity"], "capacity", 2 * (options["num_envs"] or 1))
        used, count = (whole_number(header[n], n, 0) for n in ("used_rows", "transitions"))
        return Header(schema, capacity, options, header["relabel"], used, count)
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"its header is malformed ({type(error).__name__}: {error})") from None


def differences(header: Header, buffer: Core) -> list[str]:
    """What keeps the snapshot from going into `buffer`."""

    def describe(fields: Any, sampler: Any, **rest: Any) -> dict[str, Any]:
        leaves = (leaf for name, nest in fields.items() for leaf in named_fields(nest, name))
        fixed = sampler and {k: v for k, v in sampler._arguments().items() if k != "beta"}
        return {**dict(leaves), **rest, "sampler": sampler and f"{_kind(sampler)}{fixed}"}

    options = header.options
    saved = describe(
        header.schema.fields, options["sampler"], capacity=header.capacity,
        num_envs=options["num_envs"], autoreset=options["autoreset"],
    )  # fmt: skip
    here = describe(
        buffer.fields, buffer.sampler, capacity=buffer.capacity, num_envs=buffer.num_envs,
        autoreset=buffer.autoreset,
    )  # fmt: skip
    found = [
        f"{name} is {saved.get(name, 'missing')} there and {here.get(name, 'missing')} here"
        for name in saved | here
        if saved.get(name) != here.get(name)
    ]
    if not found and _row_layout(header.schema) != _row_layout(buffer._schema):
        found.append("the fields are in another order")
    return found


def _kind(sampler: Any) -> str:
    return next(name for name, kind in _SAMPLERS.items() if isinstance(sampler, kind))


def _row_layout(schema: Schema) -> dict[str, Any]:
    offsets = [[leaf.name, leaf.offset] for leaves in schema.leaves.values() for leaf in leaves]
    return {"bytes": schema.row_bytes, "offsets": offsets}


def _encode_nest(nest: Nest) -> dict[str, Any]:
    if isinstance(nest, Field):
        types = {"dtype": type_name(nest.dtype), "store": type_name(nest.store)}
        return {"field": {**vars(nest), **types}}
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
    """Of the JSON's brackets, found without the parser, which recurses."""
    # An unclosed string runs to the end, so that no byte is looked at twice.
    brackets = re.sub(rb'"(?:[^"\\]|\\.?)*+"?|[^][{}"]+', b"", data, flags=re.DOTALL)
    return max(itertools.accumulate(1 if byte in b"[{" else -1 for byte in brackets), default=0)
