"""Writes steps into the rings, and notes every change in a journal.

All storages keep their index with this code. A GPU storage then applies the journal with
`write_gpu`; on the host the rows are already in place.
"""

import numpy as np

from rlbuffers.replay.adding.episode_rule import episode_rule
from rlbuffers.replay.adding.journal import Journal
from rlbuffers.replay.adding.rings_cpu import (
    append_row,
    close_episode,
    divided,
    enter_step,
    fill_in_patches,
    finish,
    truncate_newest,
)
from rlbuffers.replay.adding.steps_cpu import (
    FINE,
    NO_AUTORESET,
    Steps,
    Written,
    check,
    check_call,
    count_restart,
    lacks_target,
    make_row,
    mark_flags,
    next_filler,
    obs_is_newest,
    obs_is_previous_next_obs,
    priority_of,
)
from rlbuffers.replay.jit import address, inlined, lean_kernel, pointer_to
from rlbuffers.replay.layout.index_cpu import header

_episode_rule = inlined(episode_rule)


@lean_kernel
def write_steps(
    index: np.ndarray,
    rings: np.ndarray,
    newest_rows: np.ndarray,
    journal: Journal,
    in_place: bool,
    steps: Steps,
    envs: np.ndarray,
    autoreset: int,
    drop_bad: bool,
) -> Written:
    """Checks all steps, and writes step i to the ring of `envs[i]`. Unless `drop_bad`, one bad
    step keeps all from being written."""
    rewards = header(index).rewards
    fault, step, part = check_call(steps, rings, newest_rows, envs, autoreset, rewards)
    if (fault != FINE and not drop_bad) or len(envs) == 0:
        return fault, step, part, 0, 0
    stack, row_bytes = newest_rows.shape[1:]
    first_env, last_env = len(rings), 0
    all_breaks = filler_like = 0
    for i, env in enumerate(envs):
        ring, flags = rings[env], steps.flags[i]
        if flags.is_masked:
            continue
        newest = address(newest_rows) + env * stack * row_bytes
        is_open, ring.link = ring.open_steps > 0 and ring.link == 0, 0
        continues = is_open and obs_is_newest(steps, i, newest, ring.head, stack)
        ends = flags.terminated or flags.truncated
        is_dropped = flags.is_bad or lacks_target(steps, i)
        if autoreset == NO_AUTORESET and ring.open_steps == 0 and ring.head > 0 and not is_dropped:
            filler_like += count_restart(steps, i, ring, newest, stack, rewards)
        filler = next_filler(flags, is_dropped, autoreset)
        closes, breaks, age, new_rows, ring.open_steps, ring.filler = _episode_rule(
            ring.open_steps, flags.is_filler, is_dropped, continues, ends, filler, stack
        )
        if closes:
            truncate_newest(index, journal, ring, env)
        ring.breaks += breaks
        ring.dropped += flags.is_bad
        all_breaks += breaks
        for rows_back in range(new_rows - 1, -1, -1):
            made = newest + divided(ring.head, stack)[1] * row_bytes
            make_row(made, steps, i, rows_back)
            row = append_row(index, journal, in_place, ring, env, made)
            if rows_back == 0:
                floats = pointer_to(address(steps.floats) + i * steps.floats.strides[0], np.float32)
                marks, priority = mark_flags(flags), priority_of(flags)
                enter_step(index, journal, ring, env, row, age, marks, floats, priority)
        first_env, last_env = min(first_env, env), max(last_env, env)
    finish(index, rings, journal, first_env, last_env)
    return fault, step, part, all_breaks, filler_like


@lean_kernel
def end_episodes(index: np.ndarray, rings: np.ndarray, journal: Journal, envs: np.ndarray) -> None:
    """Closes the open episodes of `envs` as truncated. No filler step is then expected."""
    for env in envs:
        close_episode(index, journal, rings[env], env)
    fill_in_patches(index, journal)


@lean_kernel
def check_and_find_episodes(
    steps: Steps, reward_size: int, newest_rows: np.ndarray, open_steps: int, opens: np.ndarray
) -> tuple[int, int, int, int, int]:
    """A dry run of successive steps of one environment, a chunk at a time.

    Sets `opens` for each step that begins an episode. Returns what `check` found, the number of
    breaks, and `open_steps` for the next chunk. `newest_rows`, [stack, row_bytes], carries over.
    """
    stack, row_bytes = newest_rows.shape
    count, all_breaks = len(opens), 0
    for i in range(count):
        if i == 0:
            continues = obs_is_newest(steps, 0, address(newest_rows), 0, stack)
        else:
            continues = obs_is_previous_next_obs(steps, i)
        ends = steps.flags[i].terminated or steps.flags[i].truncated
        _, breaks, age, _, open_steps, _ = _episode_rule(
            open_steps, False, False, continues, ends, False, stack
        )
        opens[i] = age == 0
        all_breaks += breaks
    for j in range(stack):
        make_row(address(newest_rows) + j * row_bytes, steps, count - 1, stack - 1 - j)
    fault, step, part = check(steps, count, reward_size)
    return fault, step, part, all_breaks, open_steps
