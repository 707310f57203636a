"""Writes the steps of a chunk into rings, by the episode rule of `adding.write_cpu`."""

from typing import Any

import numpy as np

from rlbuffers.replay.adding.episode_rule import episode_rule
from rlbuffers.replay.adding.journal import Journal
from rlbuffers.replay.adding.rings_cpu import (
    append_row,
    close_episode,
    divided,
    enter_step,
    finish,
    truncate_newest,
)
from rlbuffers.replay.chunks.format import ALL_FLAGS, BAD, CONTINUES, ENTRY, ENTRY_BYTES, OPENS
from rlbuffers.replay.jit import address, copy_bytes, inlined, lean_kernel, pointer_to, struct_at
from rlbuffers.replay.layout.index import ENDED, LIVE, STAND_IN
from rlbuffers.replay.layout.index_cpu import header

# Of one chunk: its number once it has been checked, how much of it has been written, and how many
# episodes had to be closed first.
PROGRESS = np.dtype([(name, np.int64) for name in ("number", "entries", "rows", "added", "closed")])

DONE, UNFINISHED, DAMAGED, HAS_PRIORITIES = range(4)

_UNDER_WAY = -1  # a link that no chunk has
_episode_rule = inlined(episode_rule)


@lean_kernel
def extend(
    index: np.ndarray,
    rings: np.ndarray,
    newest_rows: np.ndarray,
    journal: Journal,
    in_place: bool,
    envs: np.ndarray,
    progress: np.ndarray,
    chunk: tuple[int, int, int, int, int, int],
    most: int,
) -> int:
    """Writes `most` more entries. The first call checks all, and changes nothing unless they do.

    `chunk` is its recorder, its number, its address, and its entries, their bytes and its rows.
    """
    recorder, number, body, entries, entry_bytes, _ = chunk
    done, (stack, row_bytes) = progress[0], newest_rows.shape[1:]
    link = recorder + number * len(envs)  # that of the chunk's first ring
    if done.number != number:
        fault = _check(index, chunk, len(envs))
        if fault != DONE:
            return fault
        done.number, done.entries, done.rows, done.added, done.closed = number, 0, 0, 0, 0
        for place, env in enumerate(envs):
            if rings[env].link != link - len(envs) + place:
                rings[env].breaks += rings[env].open_steps > 0
                done.closed += rings[env].open_steps > 0
                close_episode(index, journal, rings[env], env)
            rings[env].link = _UNDER_WAY
    source = body + entries * entry_bytes + done.rows * row_bytes
    for at in range(done.entries, min(done.entries + most, entries)):
        entry = struct_at(body + at * entry_bytes, ENTRY)
        env, flags = envs[entry.ring], entry.flags
        ring, continues, opens = rings[env], flags & CONTINUES != 0, flags & OPENS != 0
        # No recorder leaves out a stack that is needed, but its rows must never be made up.
        is_dropped = flags & LIVE == 0 or not (opens or (continues and ring.open_steps > 0))
        closes, breaks, age, new_rows, ring.open_steps, _ = _episode_rule(
            ring.open_steps, False, is_dropped, continues, flags & ENDED != 0, False, stack
        )
        if closes:
            truncate_newest(index, journal, ring, env)
        ring.breaks += breaks
        ring.dropped += flags & BAD != 0
        given = _rows_of(flags, stack)
        source += given * row_bytes
        for rows_back in range(new_rows, 0, -1):
            made = source - rows_back * row_bytes
            newest = address(newest_rows) + (env * stack + divided(ring.head, stack)[1]) * row_bytes
            copy_bytes(newest, made, row_bytes)
            row = append_row(index, journal, in_place, ring, env, made)
            if rows_back == 1:
                floats, marks = _floats(body + at * entry_bytes), flags & (ENDED | STAND_IN)
                enter_step(index, journal, ring, env, row, age, marks, floats, entry.priority)
                done.added += 1
        done.entries, done.rows = at + 1, done.rows + given
    first_env, last_env = len(rings), 0
    for place, env in enumerate(envs):
        first_env, last_env = min(first_env, env), max(last_env, env)
        rings[env].link = link + place if done.entries == entries else _UNDER_WAY
    finish(index, rings, journal, first_env, last_env)
    return DONE if done.entries == entries else UNFINISHED


@inlined
def _check(index: np.ndarray, chunk: tuple[int, int, int, int, int, int], rings: int) -> int:
    """A checksum shows only that the chunk is as it was written, and kernels trust the index."""
    _, _, body, entries, entry_bytes, rows = chunk
    rewards, has_priorities = header(index).rewards, False
    for at in range(entries):
        entry, floats = struct_at(body + at * entry_bytes, ENTRY), _floats(body + at * entry_bytes)
        is_fine = 0 <= entry.ring < rings and 0 <= entry.flags <= ALL_FLAGS
        is_fine &= entry.flags & ENDED != ENDED and entry.priority < np.inf
        for j in range(rewards + header(index).discounts):
            is_fine &= np.isfinite(floats[j]) if j < rewards else 0 <= floats[j] <= 1
        if not is_fine:
            return DAMAGED
        rows -= _rows_of(entry.flags, header(index).stack)
        has_priorities |= entry.priority >= 0
    keeps_priorities = header(index).min_priority > 0
    return DAMAGED if rows else HAS_PRIORITIES if has_priorities and not keeps_priorities else DONE


@inlined
def _rows_of(flags: int, stack: int) -> int:
    return (flags & LIVE != 0) * (1 + stack * (flags & OPENS != 0))


@inlined
def _floats(entry: int) -> Any:
    return pointer_to(entry + ENTRY_BYTES, np.float32)
