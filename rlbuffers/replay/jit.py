"""How the Numba kernels are compiled, and what they need that Numba lacks: raw memory.

Every undocumented option of Numba that this package uses is here.
"""

import functools
import itertools
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

_NO_REFERENCE_COUNTS = {"_nrt": False}
_NO_ENTRY_POINTS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


@functools.cache
def _sources_digest() -> str:
    """Numba renews a cached kernel when its own file changes, not when one that it uses does."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return f"_{zlib.crc32(b''.join(path.read_bytes() for path in paths)):08x}"


def _cached(compiler: Callable[..., Any], function: Callable[..., Any], **options: Any) -> Any:
    function.__qualname__ += _sources_digest()  # the cache's files are named after this
    try:
        return compiler(cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # no folder is writable, as in a read-only container
        return compiler(error_model="numpy", **options)(function)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compiles on first use. The code does not depend on the fields, so one cache serves all."""
    return _cached(numba.njit, function, nogil=True, **options)


def c_function(function: Callable[..., None], *parameters: Any) -> Any:
    """Compiles it now, as a C function with these parameters and no result."""
    return _cached(functools.partial(numba.cfunc, numba.void(*parameters)), function)


@functools.cache
def decoder(function: Callable[[int, int, int, int], None]) -> Any:
    """Compiles a codec's `decode(frame, stored, frame_bytes, upcoming)`, for `cpu_decoder`."""
    return c_function(function, *[numba.int64] * 4)


def lean_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that makes no arrays, and so need not count references to those it is given."""
    return kernel(function, **_NO_REFERENCE_COUNTS)


def inlined(function: Callable[..., Any]) -> Any:
    """A part of kernels. It has no entry point for Python, which would be slow to compile."""
    return numba.njit(function, error_model="numpy", forceinline=True, **_NO_ENTRY_POINTS)


_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)
_NOT_VOLATILE = ir.IntType(1)(0)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls a function of LLVM or of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments)


def _copy_bytes(context: Any, target: Any, source: Any, nbytes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, _BYTES) for address in args[:2]]
        _call(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, args[2], _NOT_VOLATILE)

    return numba.void(numba.int64, numba.int64, numba.int64), build


def _zero_bytes(context: Any, target: Any, nbytes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, zero = builder.inttoptr(args[0], _BYTES), ir.IntType(8)(0)
        _call(builder, "llvm.memset.p0.i64", ir.VoidType(), target, zero, args[1], _NOT_VOLATILE)

    return numba.void(numba.int64, numba.int64), build


def _same_bytes(context: Any, first: Any, second: Any, nbytes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = [builder.inttoptr(address, _BYTES) for address in args[:2]]
        difference = _call(builder, "memcmp", _INT32, *pointers, args[2])
        return builder.icmp_signed("==", difference, _INT32(0))

    return numba.boolean(numba.int64, numba.int64, numba.int64), build


def _prefetch(context: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = builder.inttoptr(args[0], _BYTES)
        for_reading, keep_close, data = _INT32(0), _INT32(3), _INT32(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), target, for_reading, keep_close, data)

    return numba.void(numba.int64), build


def _differing_words(context: Any, first: Any, second: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        eight = ir.VectorType(_INT32, 8).as_pointer()
        words = [builder.load(builder.inttoptr(address, eight), align=1) for address in args]
        bits = builder.bitcast(builder.icmp_unsigned("!=", *words), ir.IntType(8))
        return builder.zext(bits, ir.IntType(64))

    return numba.int64(numba.int64, numba.int64), build


def _count_bits(context: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return numba.int64(numba.int64), build


def _lowest_bit(context: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_not_zero = ir.IntType(1)(1)
        return builder.cttz(args[0], is_not_zero)

    return numba.int64(numba.int64), build


def _fetch_add(context: Any, address: Any, amount: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", word, args[1], "monotonic")

    return numba.int64(numba.int64, numba.int64), build


def _load(builder: Any, address: Any, nbytes: int) -> Any:
    vector = ir.VectorType(ir.IntType(8), nbytes)
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)


def _shuffled(builder: Any, left: Any, right: Any, places: Any) -> Any:
    mask = ir.VectorType(_INT32, len(places))([int(place) for place in places])
    return builder.shuffle_vector(left, right, mask)


def _interleave(builder: Any, joined: Any, frames: list[Any], places: np.ndarray) -> None:
    vectors = [_load(builder, frame, places.shape[1]) for frame in frames]
    while len(vectors) > 1:  # a shuffle joins only two, of equal length
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[-1])
        vectors = [_shuffled(builder, *pair, range(2 * pair[0].type.count)) for pair in pairs]
    _store(builder, joined, _shuffled(builder, vectors[0], vectors[0], places.ravel().argsort()))


def _separate(builder: Any, joined: Any, frames: list[Any], places: np.ndarray) -> None:
    vector = _load(builder, joined, places.size)
    for frame, own in zip(frames, places, strict=True):
        _store(builder, frame, _shuffled(builder, vector, vector, own))


def _moving_runs(move: Callable[[Any, Any, list[Any], np.ndarray], None]) -> Any:
    """`move` gets the place of each frame's bytes where the runs of all frames take turns."""

    def typed(
        context: Any, joined: Any, first: Any, stride: Any, runs: Any, run_bytes: Any, stack: Any
    ) -> Any:
        sizes = runs, stack, run_bytes
        if not all(isinstance(size, numba.types.IntegerLiteral) for size in sizes):
            return None
        shape = [size.literal_value for size in sizes]
        places = np.arange(math.prod(shape)).reshape(shape).swapaxes(0, 1).reshape(shape[1], -1)

        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            frames = itertools.accumulate([args[2]] * (shape[1] - 1), builder.add, initial=args[1])
            move(builder, args[0], list(frames), places)

        return numba.void(*[numba.int64] * 3, runs, run_bytes, stack), build

    return intrinsic(prefer_literal=True)(typed)


def _call_address(context: Any, function: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in args[1:]])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return numba.void(*[numba.int64] * 5), build


def _from_address(result: Any) -> Any:
    """Builds a cast of the first argument, an address, to the pointer type `result`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return build


def _struct_at(context: Any, address: Any, dtype: Any) -> Any:
    return dtype.dtype(numba.int64, dtype), _from_address(dtype.dtype)


def _pointer_to(context: Any, address: Any, dtype: Any) -> Any:
    pointer = numba.types.CPointer(dtype.dtype)
    return pointer(numba.int64, dtype), _from_address(pointer)


def _void_pointer(context: Any, address: Any) -> Any:
    return numba.types.voidptr(numba.int64), _from_address(numba.types.voidptr)


# These take addresses. Numba's slice assignment copies byte by byte.
copy_bytes = intrinsic(_copy_bytes)
zero_bytes = intrinsic(_zero_bytes)
same_bytes = intrinsic(_same_bytes)
differing_words = intrinsic(_differing_words)  # a bit for each of 8 words of 4 bytes
prefetch = intrinsic(_prefetch)
fetch_add = intrinsic(_fetch_add)
struct_at = intrinsic(_struct_at)  # (address, structured dtype): its members are attributes
pointer_to = intrinsic(_pointer_to)  # (address, number type): it can be indexed
void_pointer = intrinsic(_void_pointer)
call_address = intrinsic(_call_address)  # (a C function such as a `decoder`, its four arguments)
# (joined, first frame, frame stride, and the constants runs, run_bytes and stack)
interleave_runs = _moving_runs(_interleave)
separate_runs = _moving_runs(_separate)

count_bits = intrinsic(_count_bits)
lowest_bit = intrinsic(_lowest_bit)  # its number, in a value that is not 0


@inlined
def address(array: np.ndarray) -> Any:
    return np.int64(array.ctypes.data)


@inlined
def array_at(address: int, shape: int | tuple[int, ...], dtype: Any) -> Any:
    """A view of raw memory, which it does not keep alive. A `lean_kernel` cannot make one."""
    return numba.carray(void_pointer(address), shape, dtype)
