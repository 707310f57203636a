"""Reads the arguments of an `add` in a kernel, by the rules of `memory.values.narrowed`.

Stored values are handled as integers of their width, since episodes are compared by bytes.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from rlbuffers.replay.layout.gpu import moved_as

# Triton compiles a kernel for the size and the divisibility of each integer in a tuple. Tagged
# like this, all addresses look alike to it.
ADDRESS_TAG = (1 << 62) + 1
_ADDRESS_TAG = tl.constexpr(ADDRESS_TAG)


@triton.constexpr_function
def bits_type(name: str) -> Any:
    return getattr(tl, f"int{8 * getattr(torch, name).itemsize}")


@triton.constexpr_function
def _is_float(name: str) -> bool:
    return "float" in name


@triton.constexpr_function
def _bound(name: str, highest: bool) -> Any:
    if name == "bool":
        return int(highest)
    limits = (torch.finfo if "float" in name else torch.iinfo)(getattr(torch, name))
    return limits.max if highest else limits.min


@triton.constexpr_function
def can_be_bad(array: Any) -> bool:
    return array.finite or array.given != array.stored


@triton.jit
def load_given(
    addresses: tl.tuple, ARRAY: tl.constexpr, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Elements in the type that they have, but bfloat16 as float32."""
    address = (addresses[ARRAY.slot] - _ADDRESS_TAG) >> 1
    value = tl.load(address.to(tl.pointer_type(moved_as(ARRAY.given))) + at, mask=mask, other=0)
    if ARRAY.given == "bfloat16":
        value = _from_bfloat16(value)
    return value


@triton.jit
def load_stored(
    addresses: tl.tuple, ARRAY: tl.constexpr, at: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The bits of the elements in their stored type, and which of them are refused."""
    value = load_given(addresses, ARRAY, at, mask)
    if _is_float(ARRAY.stored):
        bits, bad = _to_float(value, ARRAY)
    else:
        bits, bad = _to_integer(value, ARRAY)
    return bits, bad


@triton.jit
def from_bits(bits: tl.tensor, ARRAY: tl.constexpr) -> tl.tensor:
    """The stored values that have these bits; bfloat16 as float32."""
    if ARRAY.stored == "bfloat16":
        value = _from_bfloat16(bits)
    else:
        value = bits.to(moved_as(ARRAY.stored), bitcast=True)
    return value


@triton.jit
def _from_bfloat16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _to_float(value: tl.tensor, ARRAY: tl.constexpr) -> tuple[tl.tensor, ...]:
    if ARRAY.given != ARRAY.stored and ARRAY.given != "float64":
        value = value.to(tl.float64 if ARRAY.stored == "float64" else tl.float32)
    if ARRAY.clamps and ARRAY.given != ARRAY.stored and ARRAY.stored != "float64":
        limit = tl.full([], _bound(ARRAY.stored, True), value.dtype)
        beyond = (tl.abs(value) > limit) & _is_finite(value)
        value = tl.where(beyond, tl.where(value > 0, limit, -limit), value)
    if ARRAY.stored == "bfloat16":  # to the nearest, and to the even one of two
        single = value.to(tl.float32).to(tl.uint32, bitcast=True)
        nearest = (single + 0x7FFF + (single >> 16 & 1)) >> 16
        bits = tl.where(value != value, 0x7FC0, nearest).to(tl.int16)
    else:
        bits = value.to(moved_as(ARRAY.stored)).to(bits_type(ARRAY.stored), bitcast=True)
    bad = ~_is_finite(from_bits(bits, ARRAY))
    if not ARRAY.finite:
        bad &= _is_finite(value)
    if ARRAY.unsigned:
        bad |= from_bits(bits, ARRAY) < 0
    if ARRAY.fraction:
        bad |= from_bits(bits, ARRAY) > 1
    return bits, bad


@triton.jit
def _is_finite(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) < float("inf")


@triton.jit
def _to_integer(value: tl.tensor, ARRAY: tl.constexpr) -> tuple[tl.tensor, ...]:
    if ARRAY.given == ARRAY.stored:
        whole, bad = value, value != value
    else:
        low = tl.full([], _bound(ARRAY.stored, False), tl.int64)
        high = tl.full([], _bound(ARRAY.stored, True), tl.int64)
        if _is_float(ARRAY.given):
            wide = value.to(tl.float64)
            # high + 1 is a power of two, so it is exact as a float, where high may not be.
            below, above = wide < low.to(tl.float64), wide >= high.to(tl.float64) + 1
            inside = tl.where(below | above, 0.0, wide)
            bad = tl.floor(inside) != inside
            whole = tl.where(bad, 0.0, inside).to(tl.int64)
        else:
            whole = value.to(tl.int64)
            below, above, bad = whole < low, whole > high, whole != whole
        if ARRAY.clamps:
            whole = tl.where(below, low, tl.where(above, high, whole))
        else:
            bad |= below | above
            whole = tl.where(bad, 0, whole)
    return whole.to(bits_type(ARRAY.stored)), bad
