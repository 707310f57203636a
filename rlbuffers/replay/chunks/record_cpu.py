"""Checks steps as `adding.write_cpu` does, and appends them to a chunk in the place of rings."""

from typing import Any, NamedTuple

import numpy as np

from rlbuffers.replay.adding.episode_rule import episode_rule
from rlbuffers.replay.adding.steps_cpu import (
    FINE,
    NO_AUTORESET,
    Steps,
    Written,
    check_call,
    count_restart,
    lacks_target,
    make_row,
    mark_flags,
    next_filler,
    obs_is_newest,
    priority_of,
)
from rlbuffers.replay.chunks.format import BAD, CONTINUES, ENTRY, ENTRY_BYTES, OPENS
from rlbuffers.replay.jit import address, copy_bytes, inlined, lean_kernel, struct_at
from rlbuffers.replay.layout.index import LIVE
from rlbuffers.replay.layout.tree import HIGHEST

FILLED = np.dtype([(name, np.int64) for name in ("number", "steps", "entries", "rows")])

_episode_rule = inlined(episode_rule)


class Draft(NamedTuple):
    """The chunk that is being made. Its tables have room for one more call."""

    entries: np.ndarray  # [n, entry_bytes] uint8, zeros at first
    rows: np.ndarray  # [n, row_bytes] uint8
    filled: np.ndarray  # [1] FILLED; numbers count from 1


@lean_kernel
def record_steps(
    draft: Draft,
    rings: np.ndarray,
    newest_rows: np.ndarray,
    steps: Steps,
    rewards: int,
    envs: np.ndarray,
    autoreset: int,
    drop_bad: bool,
) -> Written:
    """As `write_steps`. A ring's `link` is the number of the last chunk that has its stack."""
    fault, step, part = check_call(steps, rings, newest_rows, envs, autoreset, rewards)
    if fault != FINE and not drop_bad:
        return fault, step, part, 0, 0
    stack, row_bytes = newest_rows.shape[1:]
    filled = draft.filled[0]
    all_breaks = filler_like = 0
    for i, env in enumerate(envs):
        ring, flags = rings[env], steps.flags[i]
        if flags.is_masked:
            continue
        newest = address(newest_rows) + env * stack * row_bytes
        continues = ring.open_steps > 0 and obs_is_newest(steps, i, newest, ring.head, stack)
        ends = flags.terminated or flags.truncated
        is_dropped = flags.is_bad or lacks_target(steps, i)
        if autoreset == NO_AUTORESET and ring.open_steps == 0 and ring.head > 0 and not is_dropped:
            filler_like += count_restart(steps, i, ring, newest, stack, rewards)
        filler = next_filler(flags, is_dropped, autoreset)
        _, breaks, _, new_rows, ring.open_steps, ring.filler = _episode_rule(
            ring.open_steps, flags.is_filler, is_dropped, continues, ends, filler, stack
        )
        ring.breaks += breaks
        ring.dropped += flags.is_bad
        all_breaks += breaks
        place = address(draft.entries) + filled.entries * draft.entries.shape[1]
        entry = _next_entry(draft, env)
        if new_rows == 0:
            entry.flags = BAD * flags.is_bad
            continue
        opens = new_rows > 1 or ring.link != filled.number
        entry.flags = LIVE | mark_flags(flags) | CONTINUES * continues | OPENS * opens
        entry.priority, ring.link = priority_of(flags), filled.number
        floats = steps.floats.strides[0]
        copy_bytes(place + ENTRY_BYTES, address(steps.floats) + i * floats, floats)
        for rows_back in range(stack * opens, -1, -1):
            row = address(draft.rows) + filled.rows * row_bytes
            make_row(row, steps, i, rows_back)
            copy_bytes(newest + ring.head % stack * row_bytes, row, row_bytes)
            ring.head += 1
            filled.rows += 1
        ring.added += 1
        filled.steps += 1
    return fault, step, part, all_breaks, filler_like


@lean_kernel
def record_ends(draft: Draft, rings: np.ndarray, envs: np.ndarray) -> None:
    """As `end_episodes`: a step that is not kept closes its ring's episode."""
    for env in envs:
        _next_entry(draft, env)
        rings[env].open_steps = rings[env].filler = 0


@inlined
def _next_entry(draft: Draft, env: int) -> Any:
    filled = draft.filled[0]
    entry = struct_at(address(draft.entries) + filled.entries * draft.entries.shape[1], ENTRY)
    entry.ring, entry.flags, entry.priority = env, 0, HIGHEST
    filled.entries += 1
    return entry
