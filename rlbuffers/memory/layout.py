"""Places values one after another in a block of bytes."""

from collections.abc import Iterable


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pack(parts: Iterable[tuple[int, int]]) -> tuple[list[int], int]:
    """The offsets of `parts`, each a (size, alignment) in bytes, and the bytes they take in all."""
    offsets, end = [], 0
    for size, alignment in parts:
        offsets.append(round_up(end, alignment))
        end = offsets[-1] + size
    return offsets, end
