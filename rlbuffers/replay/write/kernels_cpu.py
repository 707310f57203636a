"""The kernels of the host's writers. All are made of `judge` and `apply`.

write_steps     both, for `add` and the bulk loads
find_episodes   `judge` alone, to check a bulk load before any of it is written
record_steps    `judge` alone, for a `Recorder`, which puts the outcomes in a chunk
write_chunk     `apply` alone, for `extend`
"""

from typing import Any, NamedTuple

import numpy as np

from rlbuffers.replay.jit import address, copy_bytes, inlined, lean_kernel, pointer_to, struct_at
from rlbuffers.replay.layout.chunk import ENTRY, ENTRY_BYTES
from rlbuffers.replay.layout.cpu import header
from rlbuffers.replay.layout.index import ENDED, LIVE
from rlbuffers.replay.layout.tree import HIGHEST
from rlbuffers.replay.store.journal import Journal
from rlbuffers.replay.write.apply_cpu import (
    advance,
    apply,
    close_episode,
    fill_in_patches,
    finish,
    newest_row,
    put_row,
)
from rlbuffers.replay.write.judge_cpu import (
    SAME_STEP,
    StagedSteps,
    check,
    floats_of,
    judge,
    make_row,
    priority_of,
)
from rlbuffers.replay.write.outcome import CONTINUES, FILLER_LIKE, IN_CHUNKS, OPENS, STEPPED

# The position of the first step with a fault, or -1; and whether any step is suspect: it broke its
# episode, or looked like a filler.
Written = tuple[int, bool]

# How much of a recorder's chunk is in use. Chunks are numbered from 1.
FILLED = np.dtype([(name, np.int64) for name in ("number", "steps", "entries", "rows")])

# A chunk that is being written: what it is, and then how far that has come.
PROGRESS = np.dtype(
    [
        *((name, np.int64) for name in ("recorder", "number", "address", "entries", "rows")),
        ("entry_bytes", np.int64),
        ("most_entries", np.int64),  # of one journal
        ("status", np.int64),
        ("entries_done", np.int64),
        ("rows_done", np.int64),
        ("added", np.int64),
        ("closed", np.int64),  # episodes that had to be closed first
    ]
)
UNCHECKED, UNFINISHED, DONE, DAMAGED, HAS_PRIORITIES = range(5)

_UNDER_WAY = -1  # a link that no chunk has


class OpenChunk(NamedTuple):
    """The chunk that a recorder is filling. Its tables have room for one more call."""

    entries: np.ndarray  # [n, entry_bytes] uint8, zeros at first
    rows: np.ndarray  # [n, row_bytes] uint8
    filled: np.ndarray  # [1] FILLED


@lean_kernel
def write_steps(
    index: np.ndarray,
    rings: np.ndarray,
    newest_rows: np.ndarray,
    journal: Journal,
    steps: StagedSteps,
    envs: np.ndarray,
    autoreset: int,
    drop_bad: bool,
) -> Written:
    """Writes step i to the ring of `envs[i]`. Unless `drop_bad`, one fault keeps all steps out."""
    faulty = check(steps, rings, newest_rows, envs, autoreset)
    if (faulty >= 0 and not drop_bad) or len(envs) == 0:
        return faulty, False
    first_env, last_env, is_suspect = len(rings), 0, False
    for i, env in enumerate(envs):
        ring = rings[env]
        is_open = ring.open_steps > 0 and ring.link == 0
        outcome = judge(steps, i, ring, newest_rows, env, is_open, autoreset)
        if not outcome & STEPPED:
            continue
        is_suspect |= _is_suspect(ring, outcome)
        ring.link = 0
        floats, priority = floats_of(steps, i), priority_of(steps, i)
        new_rows = apply(index, journal, ring, env, outcome, floats, priority)
        for rows_back in range(new_rows - 1, -1, -1):
            row = newest_row(newest_rows, ring, env, rows_back)
            make_row(row, steps, i, rows_back)
            put_row(journal, rows_back, row)
        first_env, last_env = min(first_env, env), max(last_env, env)
    finish(index, rings, journal, first_env, last_env)
    return faulty, is_suspect


@lean_kernel
def end_episodes(index: np.ndarray, rings: np.ndarray, journal: Journal, envs: np.ndarray) -> None:
    """Closes the open episodes of `envs` as truncated. No filler step is then expected."""
    for env in envs:
        close_episode(index, journal, rings[env], env)
    fill_in_patches(index, journal)


@lean_kernel
def find_episodes(
    rings: np.ndarray,
    newest_rows: np.ndarray,
    steps: StagedSteps,
    envs: np.ndarray,
    opens: np.ndarray,
) -> int:
    """`write_steps` without an index. Sets `opens` for each step that begins an episode."""
    faulty = check(steps, rings, newest_rows, envs, SAME_STEP)
    for i, env in enumerate(envs):
        ring = rings[env]
        outcome = judge(steps, i, ring, newest_rows, env, ring.open_steps > 0, SAME_STEP)
        _, age, new_rows = advance(ring, outcome, newest_rows.shape[1])
        opens[i] = age == 0
        ring.head += new_rows
        for rows_back in range(new_rows - 1, -1, -1):
            make_row(newest_row(newest_rows, ring, env, rows_back), steps, i, rows_back)
    return faulty


@lean_kernel
def record_steps(
    chunk: OpenChunk,
    rings: np.ndarray,
    newest_rows: np.ndarray,
    steps: StagedSteps,
    envs: np.ndarray,
    autoreset: int,
    drop_bad: bool,
) -> Written:
    """As `write_steps`. A ring's `link` is the number of the last chunk that has its stack."""
    faulty = check(steps, rings, newest_rows, envs, autoreset)
    if faulty >= 0 and not drop_bad:
        return faulty, False
    stack, row_bytes = newest_rows.shape[1:]
    filled, is_suspect = chunk.filled[0], False
    for i, env in enumerate(envs):
        ring = rings[env]
        outcome = judge(steps, i, ring, newest_rows, env, ring.open_steps > 0, autoreset)
        if not outcome & STEPPED:
            continue
        is_suspect |= _is_suspect(ring, outcome)
        _, _, new_rows = advance(ring, outcome, stack)
        if not new_rows:
            _append_entry(chunk, env, outcome, HIGHEST)
            continue
        if new_rows > 1 or ring.link != filled.number:
            outcome |= OPENS
        floats = _append_entry(chunk, env, outcome, priority_of(steps, i))
        copy_bytes(floats, floats_of(steps, i), steps.floats.strides[0])
        new_rows = _rows_in_chunk(outcome, stack)
        ring.head += new_rows
        for rows_back in range(new_rows - 1, -1, -1):
            row = address(chunk.rows) + filled.rows * row_bytes
            make_row(row, steps, i, rows_back)
            copy_bytes(newest_row(newest_rows, ring, env, rows_back), row, row_bytes)
            filled.rows += 1
        ring.link = filled.number
        ring.added += 1
        filled.steps += 1
    return faulty, is_suspect


@lean_kernel
def record_ends(chunk: OpenChunk, rings: np.ndarray, envs: np.ndarray) -> None:
    """As `end_episodes`: a step that is not kept closes its ring's episode."""
    for env in envs:
        _append_entry(chunk, env, 0, HIGHEST)
        rings[env].open_steps = rings[env].filler = 0


@lean_kernel
def write_chunk(
    index: np.ndarray,
    rings: np.ndarray,
    newest_rows: np.ndarray,
    journal: Journal,
    envs: np.ndarray,
    progress: np.ndarray,
) -> None:
    """Writes a chunk's next entries. The first call checks all, and stops if one is wrong."""
    chunk = progress[0]
    stack, row_bytes = newest_rows.shape[1:]
    link = chunk.recorder + chunk.number * len(envs)  # that of the chunk's first ring
    if chunk.status == UNCHECKED:
        chunk.status = _check_chunk(index, chunk, len(envs))
        if chunk.status != UNFINISHED:
            return
        for place, env in enumerate(envs):
            if rings[env].link != link - len(envs) + place:
                rings[env].breaks += rings[env].open_steps > 0
                chunk.closed += rings[env].open_steps > 0
                close_episode(index, journal, rings[env], env)
    rows = chunk.address + chunk.entries * chunk.entry_bytes
    end = min(chunk.entries_done + chunk.most_entries, chunk.entries)
    for at in range(chunk.entries_done, end):
        entry = struct_at(chunk.address + at * chunk.entry_bytes, ENTRY)
        env, outcome = envs[entry.ring], np.int64(entry.outcome)
        ring = rings[env]
        chunk.rows_done += _rows_in_chunk(outcome, stack)
        # No recorder leaves out a stack that is needed, but its rows must never be made up.
        if not (outcome & OPENS or (outcome & CONTINUES and ring.open_steps > 0)):
            outcome &= ~LIVE
        floats = chunk.address + at * chunk.entry_bytes + ENTRY_BYTES
        new_rows = apply(index, journal, ring, env, outcome, floats, entry.priority)
        for rows_back in range(new_rows - 1, -1, -1):
            row = rows + (chunk.rows_done - 1 - rows_back) * row_bytes
            copy_bytes(newest_row(newest_rows, ring, env, rows_back), row, row_bytes)
            put_row(journal, rows_back, row)
        chunk.added += new_rows > 0
    chunk.entries_done = end
    chunk.status = DONE if end == chunk.entries else UNFINISHED
    first_env, last_env = len(rings), 0
    for place, env in enumerate(envs):
        first_env, last_env = min(first_env, env), max(last_env, env)
        rings[env].link = link + place if chunk.status == DONE else _UNDER_WAY
    finish(index, rings, journal, first_env, last_env)


@inlined
def _is_suspect(ring: Any, outcome: int) -> bool:
    breaks = ring.open_steps > 0 and outcome & (LIVE | CONTINUES) == LIVE
    return breaks or outcome & FILLER_LIKE != 0


@inlined
def _append_entry(chunk: OpenChunk, env: int, outcome: int, priority: float) -> int:
    """Returns the address for the entry's rewards and discounts."""
    place = address(chunk.entries) + chunk.filled[0].entries * chunk.entries.shape[1]
    entry = struct_at(place, ENTRY)
    entry.ring = env
    entry.outcome = outcome & IN_CHUNKS
    entry.priority = priority
    chunk.filled[0].entries += 1
    return place + ENTRY_BYTES


@inlined
def _rows_in_chunk(outcome: int, stack: int) -> int:
    return (outcome & LIVE != 0) * (1 + stack * (outcome & OPENS != 0))


@inlined
def _check_chunk(index: np.ndarray, chunk: Any, rings: int) -> int:
    """A checksum shows only that the chunk is as it was written, and kernels trust the index."""
    rewards, rows, has_priorities = header(index).rewards, 0, False
    for at in range(chunk.entries):
        entry = struct_at(chunk.address + at * chunk.entry_bytes, ENTRY)
        floats = pointer_to(chunk.address + at * chunk.entry_bytes + ENTRY_BYTES, np.float32)
        is_fine = 0 <= entry.ring < rings and 0 <= entry.outcome <= IN_CHUNKS
        is_fine &= entry.outcome & ENDED != ENDED and entry.priority < np.inf
        for j in range(rewards + header(index).discounts):
            is_fine &= np.isfinite(floats[j]) if j < rewards else 0 <= floats[j] <= 1
        if not is_fine:
            return DAMAGED
        rows += _rows_in_chunk(entry.outcome, header(index).stack)
        has_priorities |= entry.priority >= 0
    if rows != chunk.rows:
        return DAMAGED
    keeps_priorities = header(index).min_priority > 0
    return HAS_PRIORITIES if has_priorities and not keeps_priorities else UNFINISHED
