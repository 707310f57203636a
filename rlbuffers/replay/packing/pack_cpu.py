"""Packs plain rows, and chooses each ring's key frames.

The best key is no frame that was seen, but the background: against a frame, a moving thing differs
where it is and where it was. So the frames of a ring vote on each word, as in Boyer and Moore's
majority vote. The background becomes the key once the words that it would have saved add up to
its own size. Noise, on which it saves nothing, never gets a second key.
"""

from typing import Any

import numpy as np

from rlbuffers.replay.jit import (
    address,
    copy_bytes,
    inlined,
    lean_kernel,
    pointer_to,
    struct_at,
    zero_bytes,
)
from rlbuffers.replay.layout.segments import SEGMENT_BYTES, WORD_BYTES
from rlbuffers.replay.packing.copies import list_copy
from rlbuffers.replay.packing.pages import NO_PAGE, release, take
from rlbuffers.replay.packing.records_cpu import pack_segment, segment_tiles

LEAST_KEY_AGE = 16  # rows; so keys take at most a sixteenth of the raw size, on the GPU too
_VOTE_EVERY = 3  # rows; odd, since some games draw their sprites in every second frame
_MOST_VOTES = 7

LEAF = np.dtype(
    [
        ("nbytes", np.int64),
        ("offset", np.int64),  # in a plain row
        ("arena_offset", np.int64),
        ("key_offset", np.int64),  # -1 if it is not compressed
    ]
)

RING = np.dtype(
    [
        ("page", np.int64),  # that records go to. The ring is one of its users, and of the key's
        ("page_used", np.int64),  # bytes
        ("key", np.int64),
        ("key_age", np.int64),  # rows
        ("regret", np.int64),  # words that the background would have saved
    ]
)

# The pages that a row is a user of.
USES = np.dtype([("page", np.int32), ("key", np.int32)])

# Sizes and addresses, since Numba is slow to take many arguments. A key has all compressed leaves.
WORK = np.dtype(
    [
        *((name, np.int64) for name in ("ring_rows", "row_bytes", "arena_row_bytes")),
        *((name, np.int64) for name in ("key_bytes", "page_bytes")),
        ("arena", np.int64),  # as the storage's kernels see it
        ("rows", np.int64),  # plain ones, [n, row_bytes]
        ("rings", np.int64),  # [envs] RING
        ("uses", np.int64),  # [rows] USES
        ("frames", np.int64),  # [key_bytes]: those of one row, padded
        ("records", np.int64),  # those of one row
        ("arena_row", np.int64),  # [arena_row_bytes]
        ("current_keys", np.int64),  # [envs, key_bytes]: a copy of each ring's
        ("backgrounds", np.int64),  # [envs, key_bytes]
        ("votes", np.int64),  # [envs, key_bytes / 4] int8
        *((name, np.int64) for name in ("rows_done", "payload_used", "copies")),  # of one journal
    ]
)

_RING_BYTES, _USES_BYTES = RING.itemsize, USES.itemsize


@lean_kernel
def pack_rows(
    work_address: int,
    leaves: np.ndarray,
    pages: np.ndarray,
    keys: np.ndarray,
    targets: np.ndarray,
    count: int,
    payload: np.ndarray,
    table: np.ndarray,
) -> int:
    """Lists the copies that put plain row i in row `targets[i]` of the arena, for i < count.

    It goes on from `rows_done`. Returns how many copies there are.
    """
    work = struct_at(work_address, WORK)
    for i in range(work.rows_done, count):
        row, env = work.rows + i * work.row_bytes, targets[i] // work.ring_rows
        ring = struct_at(work.rings + env * _RING_BYTES, RING)
        uses = struct_at(work.uses + targets[i] * _USES_BYTES, USES)
        release(pages, uses.page)
        release(keys, uses.key)
        zero_bytes(work.arena_row, work.arena_row_bytes)
        for leaf in leaves:
            packed = leaf.key_offset >= 0
            place = work.frames + leaf.key_offset if packed else work.arena_row + leaf.arena_offset
            copy_bytes(place, row + leaf.offset, leaf.nbytes)

        paid_for = ring.regret * WORD_BYTES > work.key_bytes and ring.key_age >= LEAST_KEY_AGE
        if ring.key == NO_PAGE or paid_for:
            _renew_key(work, ring, env, keys)
            _send(work, payload, table, keys[ring.key].address, _key(work, env), work.key_bytes)
        nbytes, words = _pack_records(work, leaves, _key(work, env))
        if ring.page == NO_PAGE or ring.page_used + nbytes > work.page_bytes:
            release(pages, ring.page)
            ring.page, ring.page_used = take(pages), 0
        records = pages[ring.page].address + ring.page_used
        _place_references(work, leaves, keys[ring.key].address, records)
        _send(work, payload, table, records, work.records, nbytes)
        target = work.arena + targets[i] * work.arena_row_bytes
        _send(work, payload, table, target, work.arena_row, work.arena_row_bytes)

        uses.page, uses.key = ring.page, ring.key
        pages[ring.page].users += 1
        keys[ring.key].users += 1
        ring.page_used += nbytes
        ring.key_age += 1
        if ring.key_age % _VOTE_EVERY == 0:
            ring.regret = max(ring.regret + _VOTE_EVERY * (words - _vote(work, env)), 0)
    work.rows_done = count
    return work.copies


@inlined
def _key(work: Any, env: int) -> int:
    return work.current_keys + env * work.key_bytes


@inlined
def _background(work: Any, env: int) -> int:
    return work.backgrounds + env * work.key_bytes


@inlined
def _renew_key(work: Any, ring: Any, env: int, keys: np.ndarray) -> None:
    if ring.key == NO_PAGE:
        copy_bytes(_background(work, env), work.frames, work.key_bytes)
    copy_bytes(_key(work, env), _background(work, env), work.key_bytes)
    release(keys, ring.key)
    ring.key, ring.key_age, ring.regret = take(keys), 0, 0


@inlined
def _pack_records(work: Any, leaves: np.ndarray, key: int) -> tuple[int, int]:
    """Returns their bytes and words. The row's references get each record's offset, for now."""
    record, all_words = work.records, 0
    for leaf in leaves:
        if leaf.key_offset >= 0:
            reference = pointer_to(work.arena_row + leaf.arena_offset, np.int64)
            for number, start in enumerate(range(0, leaf.nbytes, SEGMENT_BYTES)):
                reference[1 + number] = record - work.records
                at, tiles = leaf.key_offset + start, segment_tiles(leaf.nbytes, start)
                record, words = pack_segment(record, work.frames + at, key + at, tiles)
                all_words += words
    return record - work.records, all_words


@inlined
def _place_references(work: Any, leaves: np.ndarray, key: int, records: int) -> None:
    for leaf in leaves:
        if leaf.key_offset >= 0:
            reference = pointer_to(work.arena_row + leaf.arena_offset, np.int64)
            reference[0] = key + leaf.key_offset
            for number in range((leaf.nbytes + SEGMENT_BYTES - 1) // SEGMENT_BYTES):
                reference[1 + number] += records


@inlined
def _send(
    work: Any, payload: np.ndarray, table: np.ndarray, target: int, source: int, nbytes: int
) -> None:
    copy_bytes(address(payload) + work.payload_used, source, nbytes)
    work.copies = list_copy(table, work.copies, target, work.payload_used, nbytes)
    work.payload_used += nbytes


@inlined
def _vote(work: Any, env: int) -> int:
    """Has `frames` vote on the ring's background. Returns in how many words they differed."""
    count, misses = work.key_bytes // WORD_BYTES, np.int32(0)
    frame = pointer_to(work.frames, np.int32)
    background = pointer_to(_background(work, env), np.int32)
    votes = pointer_to(work.votes + env * count, np.int8)
    for i in range(count):
        seen, held, lead = frame[i], background[i], votes[i]
        misses = np.int32(misses + (seen != held))
        background[i] = seen if lead == 0 else held
        lead = np.int8(lead + 1) if seen == held else np.int8(lead - 1)
        votes[i] = min(max(lead, np.int8(0)), np.int8(_MOST_VOTES))
    if 2 * misses > count:  # a cut to another scene, which should not wait to win the vote
        copy_bytes(_background(work, env), work.frames, work.key_bytes)
        zero_bytes(work.votes + env * count, count)
    return int(misses)
