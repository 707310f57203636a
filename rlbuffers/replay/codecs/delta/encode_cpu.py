"""Packs plain rows, and chooses each ring's keyframes.

The best keyframe is no frame that was seen, but the background: against a frame, a moving thing
differs where it is and where it was. So the frames of a ring vote on each word, as in Boyer and
Moore's majority vote. The background becomes the keyframe once the words that it would have saved
add up to its own size. Noise, on which it saves nothing, never gets a second keyframe.
"""

from typing import Any

import numpy as np

from rlbuffers.replay.codecs.delta.deltas_cpu import pack_segment, segment_tiles
from rlbuffers.replay.codecs.delta.format import SEGMENT_BYTES, WORD_BYTES
from rlbuffers.replay.codecs.delta.pages import NO_PAGE, release, take
from rlbuffers.replay.jit import (
    address,
    copy_bytes,
    inlined,
    lean_kernel,
    pointer_to,
    struct_at,
    zero_bytes,
)
from rlbuffers.replay.store.journal import list_copy

LEAST_KEYFRAME_AGE = (
    16  # rows; so keyframes take at most a sixteenth of the raw size, on the GPU too
)
_VOTE_EVERY = 3  # rows; odd, since some games draw their sprites in every second frame
_MOST_VOTES = 7

LEAF = np.dtype(
    [
        ("nbytes", np.int64),
        ("offset", np.int64),  # in a plain row
        ("arena_offset", np.int64),
        ("keyframe_offset", np.int64),  # -1 if it is not compressed
    ]
)

RING_STATE = np.dtype(
    [
        (
            "page",
            np.int64,
        ),  # that deltas go to. The ring is one of its users, and of the keyframe's
        ("page_used", np.int64),  # bytes
        ("keyframe", np.int64),
        ("keyframe_age", np.int64),  # rows
        ("could_have_saved", np.int64),  # words that the background would have saved
    ]
)

# The pages that a row is a user of.
USES = np.dtype([("page", np.int32), ("keyframe", np.int32)])

# Sizes and addresses, since Numba is slow to take many arguments.
WORK = np.dtype(
    [
        *((name, np.int64) for name in ("ring_rows", "row_bytes", "arena_row_bytes")),
        *((name, np.int64) for name in ("keyframe_bytes", "page_bytes")),
        ("arena", np.int64),  # as the storage's kernels see it
        ("rows", np.int64),  # plain ones, [n, row_bytes]
        ("rings", np.int64),  # [envs] RING_STATE
        ("uses", np.int64),  # [rows] USES
        ("frames", np.int64),  # [keyframe_bytes]: those of one row, padded
        ("deltas", np.int64),  # those of one row
        ("arena_row", np.int64),  # [arena_row_bytes]
        ("current_keyframes", np.int64),  # [envs, keyframe_bytes]: a copy of each ring's
        ("backgrounds", np.int64),  # [envs, keyframe_bytes]
        ("votes", np.int64),  # [envs, keyframe_bytes / 4] int8
        *((name, np.int64) for name in ("rows_done", "payload_used", "copies")),  # of one journal
    ]
)

_RING_STATE_BYTES, _USES_BYTES = RING_STATE.itemsize, USES.itemsize


@lean_kernel
def encode_rows(
    work_address: int,
    leaves: np.ndarray,
    pages: np.ndarray,
    keyframes: np.ndarray,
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
        ring = struct_at(work.rings + env * _RING_STATE_BYTES, RING_STATE)
        uses = struct_at(work.uses + targets[i] * _USES_BYTES, USES)
        release(pages, uses.page)
        release(keyframes, uses.keyframe)
        zero_bytes(work.arena_row, work.arena_row_bytes)
        for leaf in leaves:
            packed = leaf.keyframe_offset >= 0
            place = (
                work.frames + leaf.keyframe_offset if packed else work.arena_row + leaf.arena_offset
            )
            copy_bytes(place, row + leaf.offset, leaf.nbytes)

        paid_for = (
            ring.could_have_saved * WORD_BYTES > work.keyframe_bytes
            and ring.keyframe_age >= LEAST_KEYFRAME_AGE
        )
        if ring.keyframe == NO_PAGE or paid_for:
            _renew_keyframe(work, ring, env, keyframes)
            _send(
                work,
                payload,
                table,
                keyframes[ring.keyframe].address,
                _keyframe(work, env),
                work.keyframe_bytes,
            )
        nbytes, words = _pack_deltas(work, leaves, _keyframe(work, env))
        if ring.page == NO_PAGE or ring.page_used + nbytes > work.page_bytes:
            release(pages, ring.page)
            ring.page, ring.page_used = take(pages), 0
        deltas = pages[ring.page].address + ring.page_used
        _place_references(work, leaves, keyframes[ring.keyframe].address, deltas)
        _send(work, payload, table, deltas, work.deltas, nbytes)
        target = work.arena + targets[i] * work.arena_row_bytes
        _send(work, payload, table, target, work.arena_row, work.arena_row_bytes)

        uses.page, uses.keyframe = ring.page, ring.keyframe
        pages[ring.page].users += 1
        keyframes[ring.keyframe].users += 1
        ring.page_used += nbytes
        ring.keyframe_age += 1
        if ring.keyframe_age % _VOTE_EVERY == 0:
            ring.could_have_saved = max(
                ring.could_have_saved + _VOTE_EVERY * (words - _vote(work, env)), 0
            )
    work.rows_done = count
    return work.copies


@inlined
def _keyframe(work: Any, env: int) -> int:
    return work.current_keyframes + env * work.keyframe_bytes


@inlined
def _background(work: Any, env: int) -> int:
    return work.backgrounds + env * work.keyframe_bytes


@inlined
def _renew_keyframe(work: Any, ring: Any, env: int, keyframes: np.ndarray) -> None:
    if ring.keyframe == NO_PAGE:
        copy_bytes(_background(work, env), work.frames, work.keyframe_bytes)
    copy_bytes(_keyframe(work, env), _background(work, env), work.keyframe_bytes)
    release(keyframes, ring.keyframe)
    ring.keyframe, ring.keyframe_age, ring.could_have_saved = take(keyframes), 0, 0


@inlined
def _pack_deltas(work: Any, leaves: np.ndarray, keyframe: int) -> tuple[int, int]:
    """Returns their bytes and words. The row's references get each delta's offset, for now."""
    delta, all_words = work.deltas, 0
    for leaf in leaves:
        if leaf.keyframe_offset >= 0:
            reference = pointer_to(work.arena_row + leaf.arena_offset, np.int64)
            for number, start in enumerate(range(0, leaf.nbytes, SEGMENT_BYTES)):
                reference[1 + number] = delta - work.deltas
                at, tiles = leaf.keyframe_offset + start, segment_tiles(leaf.nbytes, start)
                delta, words = pack_segment(delta, work.frames + at, keyframe + at, tiles)
                all_words += words
    return delta - work.deltas, all_words


@inlined
def _place_references(work: Any, leaves: np.ndarray, keyframe: int, deltas: int) -> None:
    for leaf in leaves:
        if leaf.keyframe_offset >= 0:
            reference = pointer_to(work.arena_row + leaf.arena_offset, np.int64)
            reference[0] = keyframe + leaf.keyframe_offset
            for number in range((leaf.nbytes + SEGMENT_BYTES - 1) // SEGMENT_BYTES):
                reference[1 + number] += deltas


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
    count, misses = work.keyframe_bytes // WORD_BYTES, np.int32(0)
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
        copy_bytes(_background(work, env), work.frames, work.keyframe_bytes)
        zero_bytes(work.votes + env * count, count)
    return int(misses)
