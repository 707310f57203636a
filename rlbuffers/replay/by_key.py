"""Checks the arguments of the calls that name transitions by key."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.field import Field, holds_exactly, type_name
from rlbuffers.memory.graph_safety import capturing, works_on_host
from rlbuffers.memory.nest import leaf_values
from rlbuffers.memory.values import as_array, from_stored, to_stored
from rlbuffers.replay.layout.schema import Leaf, Schema
from rlbuffers.replay.storage.base import Storage


def as_keys(keys: Any) -> Tensor:
    """Contiguous int64, of any shape, on the device that they are on."""
    if not isinstance(keys, Tensor):
        array = as_array(keys, "keys")
        if array.size and array.dtype.kind not in "iu":
            raise ValueError(f"keys must be the int64 keys of a batch, but are {array.dtype}.")
        return torch.from_numpy(array.astype(np.int64, order="C"))
    if keys.dtype != torch.int64:
        raise ValueError(f"keys must be the int64 keys of a batch, but are {keys.dtype}.")
    return keys.contiguous()


def held_keys(storage: Storage, keys: Any) -> Tensor:
    """The keys on the host, once each is seen to name a transition that is still there."""
    works_on_host("get()", "Call it outside the graph.")
    given = as_keys(keys).cpu()
    if given.dim() != 1:
        raise ValueError(f"get() takes a 1-D list of keys, but got shape {tuple(given.shape)}.")
    storage.fetch_index()
    held = storage.index.holds(given.numpy())
    if not held.all():
        position = int(held.argmin())
        raise ValueError(
            f"The key {int(given[position])} at position {position} names no transition in this "
            f"buffer: it is padding, or its rows have been overwritten since."
        )
    return given


def keys_and_errors(keys: Any, errors: Any) -> tuple[Tensor, Tensor]:
    """Both flat, with the errors as float32 or float64."""
    keys = as_keys(keys)
    if not isinstance(errors, Tensor):
        errors = torch.from_numpy(as_array(errors, "errors").astype(np.float64))
    if errors.shape != keys.shape and errors.shape != (*keys.shape, 1):
        raise ValueError(
            f"update_priorities needs one error for each key, but keys has shape "
            f"{tuple(keys.shape)} and errors {tuple(errors.shape)}."
        )
    if errors.dtype != torch.float32:
        errors = errors.double()
    return keys.view(-1), errors.detach().contiguous().view(-1)


def new_extras(
    schema: Schema, keys: Tensor, extras: Mapping[str, Any]
) -> list[tuple[Leaf, Tensor]]:
    """Each leaf of the given extras, checked, as [keys, bytes] uint8."""
    if not extras or not extras.keys() <= set(schema.extras):
        raise ValueError(
            f"update() rewrites extras, and this buffer has {list(schema.extras)}, "
            f"but it was given {list(extras)}."
        )
    values = []
    for name, given in extras.items():
        parts = leaf_values(schema.nests[name], given, name)
        for leaf, part in zip(schema.leaves[name], parts, strict=True):
            stored = _stored(part, leaf.field, leaf.name, (*keys.shape, *leaf.field.shape))
            if size := keys.numel() * math.prod(leaf.field.shape):
                flat = stored.contiguous().view(size).as_strided((size,), (1,))
                values.append((leaf, flat.view(torch.uint8).view(keys.numel(), -1)))
    return values


def _stored(value: Any, field: Field, name: str, shape: tuple[int, ...]) -> Tensor:
    """A tensor that needs no check stays on its device. Anything else is checked on the host."""
    if field.finite and field.store.is_floating_point:
        works_on_host(f"Checking that {name} is finite", "Make the field without finite=True.")
    elif isinstance(value, Tensor) and value.shape == shape:
        value = value.detach()
        if holds_exactly(field.store, value.dtype):
            return value.to(field.store)
        if (
            field.overflow == "clamp"
            and field.store.is_floating_point
            and value.is_floating_point()
        ):
            limit = torch.finfo(field.store).max
            wide = value.to(torch.promote_types(value.dtype, torch.float32))
            return torch.where(wide.isinf(), wide, wide.clamp(-limit, limit)).to(field.store)
        if capturing():
            raise RuntimeError(
                f"{name} is {type_name(value.dtype)} and is stored as {type_name(field.store)}. "
                f"That is checked on the host, which a CUDA graph cannot record. Convert it first, "
                f'or give the field overflow="clamp".'
            )
    return from_stored(to_stored(value, field, name, shape), field)
