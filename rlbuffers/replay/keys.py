"""Checks the arguments of the calls that name transitions by key."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.field import Field, holds_exactly, type_name
from rlbuffers.memory.graph_safety import capturing, works_on_host
from rlbuffers.memory.nest import leaf_values
from rlbuffers.memory.values import as_array, from_stored, to_stored
from rlbuffers.ops import faults
from rlbuffers.replay.layout.schema import Leaf, Schema
from rlbuffers.replay.store.engine import Rewrite


def _bad_reward(position: int, _: int = 0, skipped: int = 0) -> ValueError:
    outcome = "An earlier update() skipped it" if skipped else "update() changed nothing"
    return ValueError(f"The reward at position {position} is not finite. {outcome}.")


_BAD_REWARD = faults.register(_bad_reward)


def as_keys(keys: Any) -> Tensor:
    """The keys as contiguous int64, of any shape, on the device that they are on."""
    if not isinstance(keys, Tensor):
        array = as_array(keys, "keys")
        if array.size and array.dtype.kind not in "iu":
            raise ValueError(f"keys must be the int64 keys of a batch, but are {array.dtype}.")
        return torch.from_numpy(array.astype(np.int64, order="C"))
    if keys.dtype != torch.int64:
        raise ValueError(f"keys must be the int64 keys of a batch, but are {keys.dtype}.")
    return keys.contiguous()


def listed_keys(keys: Any) -> Tensor:
    if (given := as_keys(keys)).dim() != 1:
        raise ValueError(f"get() takes a 1-D list of keys, but got shape {tuple(given.shape)}.")
    return given


def rings_and_ages(env: Any, age: Any, device: torch.device) -> tuple[Tensor, ...]:
    """The arguments of `key_at`, as contiguous int64 tensors of one shape."""
    env, age = _whole_numbers(env, "env", device), _whole_numbers(age, "age", device)
    if env.shape != age.shape:
        try:
            env, age = torch.broadcast_tensors(env, age)
        except RuntimeError:
            shapes = f"{tuple(env.shape)} and {tuple(age.shape)}"
            raise ValueError(f"env and age must broadcast, but have the shapes {shapes}.") from None
    return env.contiguous(), age.contiguous()


def _whole_numbers(value: Any, name: str, device: torch.device) -> Tensor:
    if type(value) is int:  # a graph can record this, and no copy from the host
        return torch.full((), value, device=device)
    if not isinstance(value, Tensor):
        value = torch.tensor(as_array(list(value) if isinstance(value, range) else value, name))
    if value.numel() and (value.is_floating_point() or value.dtype == torch.bool):
        raise ValueError(f"{name} must hold whole numbers, but is {value.dtype}. Use .long().")
    return value.long()


def checked_pick(name: str, picked: Any, count: int, device: torch.device) -> tuple[Any, ...]:
    """The keys and the weights that a user's sampler has returned."""
    if not isinstance(picked, tuple | list) or len(picked) != 2:
        raise ValueError(
            f"{name}.pick must return (keys, weights), with None where there are no weights, but "
            f"returned {_described(picked)}."
        )
    keys, weights = picked

    def fits(value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape == (count,) and value.device == device

    if not (fits(keys) and keys.dtype == torch.int64):
        wrong, expected = keys, "keys as an int64 tensor"
    elif weights is not None and not (fits(weights) and weights.is_floating_point()):
        wrong, expected = weights, "weights as None or a float tensor"
    elif weights is not None and weights.is_cpu and not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError(f"{name}.pick returned a weight that is negative or not finite.")
    else:
        return keys.contiguous(), None if weights is None else weights.detach()
    raise ValueError(
        f"{name}.pick must return {expected} of shape ({count},) on {device}, but returned "
        f"{_described(wrong)}."
    )


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{type_name(value.dtype)} of shape {tuple(value.shape)} on {value.device}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def keys_and_errors(keys: Any, errors: Any) -> tuple[Tensor, Tensor]:
    """The arguments of `update_priorities`, both flat, with the errors as float32 or float64."""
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


def rewrites(
    schema: Schema, keys: Tensor, given: Mapping[str, Any], own_faults: faults.Faults
) -> list[Rewrite]:
    """Checks new values for any field but the observation."""
    extras: list[tuple[Leaf | None, Tensor]] = []
    for name in (name for name in given if name != "reward"):
        parts = leaf_values(schema.nests[name], given[name], name)
        for leaf, part in zip(schema.leaves[name], parts, strict=True):
            stored = _stored(part, leaf.field, leaf.name, (*keys.shape, *leaf.field.shape))
            if stored.numel():
                extras.append((leaf, _as_bytes(stored, keys.numel())))
    values = [(keys.view(-1), extras)] if extras else []
    if "reward" in given:
        field = dataclasses.replace(schema.reward, finite=False)
        reward = _stored(given["reward"], field, "reward", (*keys.shape, *field.shape)).float()
        if count := keys.numel():
            finite_keys = _with_finite_rewards(keys.view(-1), reward.reshape(count, -1), own_faults)
            # It goes first, since the write of the extras to a disk may fail, and be made later.
            values.insert(0, (finite_keys, [(None, _as_bytes(reward, count))]))
    return values


def _as_bytes(value: Tensor, rows: int) -> Tensor:
    size = value.numel()
    return value.contiguous().view(size).as_strided((size,), (1,)).view(torch.uint8).view(rows, -1)


def _with_finite_rewards(keys: Tensor, reward: Tensor, own_faults: faults.Faults) -> Tensor:
    """On the host, a reward that is not finite raises. On a GPU, its key becomes -1."""
    keys = keys.to(reward.device)
    bad = ~reward.isfinite().all(1) & (keys >= 0)
    position = bad.byte().argmax(0, keepdim=True)
    if reward.is_cuda:
        own_faults.note_if(bad[position], _BAD_REWARD, position, position, 1)
    elif bad.any():
        raise _bad_reward(int(position))
    return keys.masked_fill(bad, -1)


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
