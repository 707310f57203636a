"""`Received`: which chunks a buffer has had, in bounded memory."""

import bisect
import collections
from typing import Any

_MOST_GAPS = 1024  # in one recorder's numbers; beyond them, the oldest is given up
_MOST_RECORDERS = 16_384  # beyond them, the one that has been silent for longest is forgotten
_MOST_SAVED_NUMBERS = 20_000  # so that they fit in a snapshot's header

# Of one recorder's chunks: the lowest number of which it is still known whether it has come; and
# the first and the end of each run of numbers that have come, ascending.
_Numbers = tuple[int, tuple[int, ...]]
_NONE: _Numbers = (0, ())


class Received:
    def __init__(self) -> None:
        self._recorders: collections.OrderedDict[int, _Numbers] = collections.OrderedDict()

    def has(self, recorder: int, number: int) -> bool:
        known_from, edges = self._recorders.get(recorder, _NONE)
        if number < known_from:
            raise ValueError(
                f"Chunk {number:,} comes too late to tell whether the buffer has had it: there "
                f"have been over {_MOST_GAPS:,} gaps in its recorder's chunks since. Send them "
                f"more nearly in order."
            )
        return bisect.bisect_right(edges, number) % 2 == 1

    def note(self, recorder: int, number: int) -> None:
        """Doing so twice is the same as once."""
        known_from, edges = self._recorders.get(recorder, _NONE)
        if edges and edges[-1] == number:  # the usual case: it is the next in order
            self._recorders[recorder] = (known_from, (*edges[:-1], number + 1))
        elif (place := bisect.bisect_right(edges, number)) % 2 == 0 and number >= known_from:
            before, after = edges[:place], edges[place:]
            before = before[:-1] if before and before[-1] == number else (*before, number)
            after = after[1:] if after and after[0] == number + 1 else (number + 1, *after)
            edges = before + after
            if len(edges) > 2 * (_MOST_GAPS + 1):
                edges = edges[2:]
                known_from = edges[0]
            self._recorders[recorder] = (known_from, edges)
        self._recorders.move_to_end(recorder)
        if len(self._recorders) > _MOST_RECORDERS:
            self._recorders.popitem(last=False)

    def as_lists(self) -> list[list[int]]:
        """[recorder, known_from, *edges] for as many of the latest recorders as a header holds."""
        lists, room = [], _MOST_SAVED_NUMBERS
        for recorder, (known_from, edges) in reversed(self._recorders.items()):
            room -= 2 + len(edges)
            if room < 0:
                break
            lists.append([recorder, known_from, *edges])
        return lists[::-1]

    @classmethod
    def from_lists(cls, lists: Any) -> "Received":
        """Raises `ValueError` or `TypeError` on what `as_lists` could not have given."""
        received = cls()
        for numbers in lists:
            is_whole = all(type(number) is int and 0 <= number < 2**63 for number in numbers)
            edges = numbers[2:]
            if not (is_whole and edges and len(edges) % 2 == 0 and edges == sorted(set(edges))):
                raise ValueError("its list of chunks is inconsistent")
            received._recorders[numbers[0]] = (numbers[1], tuple(edges))
        return received
