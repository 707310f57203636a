"""How Numba kernels read staged steps: checking them, comparing frames, and making rows."""

from typing import Any, NamedTuple

import numpy as np

from rlbuffers.replay.adding.episode_rule import FILLER_ANYWHERE, FILLER_AT_FINAL
from rlbuffers.replay.jit import address, copy_bytes, inlined, same_bytes, zero_bytes
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.tree import HIGHEST

# A leaf of obs. The last three are addresses, each of [n, stack, frame_bytes].
OBS_LEAF = np.dtype(
    [
        ("offset", np.int64),  # of its frame in a row
        ("frame_bytes", np.int64),
        ("stack", np.int64),
        ("obs", np.int64),
        ("next_obs", np.int64),
        ("final_obs", np.int64),
    ]
)

STEP_FLAGS = np.dtype(
    [
        ("terminated", np.bool_),
        ("truncated", np.bool_),
        ("use_final_obs", np.bool_),  # in the place of next_obs
        ("no_final", np.bool_),  # the step ends its episode, and its next_obs is not known
        ("is_masked", np.bool_),  # the environment did not step
        ("bad_next_obs", np.bool_),  # it has a value that cannot be stored
        ("is_bad", np.bool_),  # another argument has one, or `check` has found a fault
        ("is_filler", np.bool_),  # the step after an end, under next-step autoreset
        ("stand_in", np.bool_),  # found by `check`
        ("has_priority", np.bool_),
        ("priority", np.float64),
    ],
    align=True,
)

# What `check` can find.
FINE, BAD_VALUE, BAD_REWARD, BAD_DISCOUNT, BAD_PRIORITY, NOT_SLIDING = range(6)

# The values of `autoreset`, as kernels take them. Whole episodes are written as SAME_STEP.
NO_AUTORESET, NEXT_STEP, SAME_STEP = range(3)
AUTORESETS = {None: NO_AUTORESET, "next_step": NEXT_STEP, "same_step": SAME_STEP}

# What a write returns: the three results of `check`, how many episodes the steps broke, and how
# many of them looked like fillers.
Written = tuple[int, int, int, int, int]


class Steps(NamedTuple):
    """The arguments of one `add`, as they are stored. Observations may be the caller's memory."""

    leaves: np.ndarray  # [leaves of obs] OBS_LEAF
    rest: np.ndarray  # [n, row_bytes] uint8: rows with the action and extras
    floats: np.ndarray  # [n, record_floats] float32: the rewards, and then the discounts
    flags: np.ndarray  # [n] STEP_FLAGS


@inlined
def check(steps: Steps, count: int, rewards: int) -> tuple[int, int, int]:
    """The first fault, the position of its step, and the number of its float or leaf.

    Afterwards, `is_bad` marks just the steps with a fault. One that is left out anyway has none.
    """
    first = (FINE, 0, 0)
    for i in range(count):
        flags = steps.flags[i]
        matters = not (flags.is_masked or flags.is_filler or lacks_target(steps, i))
        fault, part = _fault(steps, i, rewards) if matters else (FINE, 0)
        flags.is_bad = fault != FINE
        if flags.is_bad and first[0] == FINE:
            first = (fault, i, part)
    return first


@inlined
def check_call(
    steps: Steps,
    rings: np.ndarray,
    newest_rows: np.ndarray,
    envs: np.ndarray,
    autoreset: int,
    rewards: int,
) -> tuple[int, int, int]:
    """`check` for the steps of one `add`, of which some may be fillers."""
    stack, row_bytes = newest_rows.shape[1:]
    for i, env in enumerate(envs):
        filler = rings[env].filler if autoreset == NEXT_STEP else 0
        is_filler = filler == FILLER_ANYWHERE
        if filler == FILLER_AT_FINAL:
            newest = address(newest_rows) + env * stack * row_bytes
            is_filler = obs_is_newest(steps, i, newest, rings[env].head, stack)
        steps.flags[i].is_filler = is_filler
    return check(steps, len(envs), rewards)


@inlined
def next_filler(flags: Any, is_dropped: bool, autoreset: int) -> int:
    """The argument of that name for `episode_rule`."""
    if autoreset != NEXT_STEP:
        return 0
    return FILLER_ANYWHERE if is_dropped or flags.stand_in else FILLER_AT_FINAL


@inlined
def count_restart(steps: Steps, i: int, ring: Any, newest: int, stack: int, rewards: int) -> bool:
    """Counts a step that follows an episode's end. Returns whether it looks like a filler, which
    leads from the final observation to another, with no reward and no end."""
    flags = steps.flags[i]
    is_like = not (flags.terminated or flags.truncated)
    for j in range(rewards):
        is_like &= steps.floats[i, j] == 0
    if is_like:
        is_like = obs_is_newest(steps, i, newest, ring.head, stack)
    if is_like:
        is_like = not _obs_is_next_obs(steps, i, i)
    ring.restarts += 1
    ring.filler_like += is_like
    return is_like


@inlined
def mark_flags(flags: Any) -> int:
    end = ix.TERMINATED if flags.terminated else ix.TRUNCATED if flags.truncated else 0
    return end | (ix.STAND_IN if flags.stand_in else 0)


@inlined
def priority_of(flags: Any) -> float:
    return flags.priority if flags.has_priority else HIGHEST


@inlined
def _fault(steps: Steps, i: int, rewards: int) -> tuple[int, int]:
    flags = steps.flags[i]
    if flags.is_bad or (flags.bad_next_obs and not flags.use_final_obs):
        return BAD_VALUE, 0
    for j in range(rewards):
        if not np.isfinite(steps.floats[i, j]):
            return BAD_REWARD, j
    for j in range(rewards, steps.floats.shape[1]):
        if not 0 <= steps.floats[i, j] <= 1:
            return BAD_DISCOUNT, j
    if not 0 <= flags.priority < np.inf:
        return BAD_PRIORITY, 0
    flags.stand_in = flags.no_final
    for j in range(len(steps.leaves)):
        shared = (steps.leaves[j].stack - 1) * steps.leaves[j].frame_bytes
        if shared and not same_bytes(_obs(steps, j, i, 1), _next_obs(steps, j, i, 0), shared):
            if not flags.terminated:
                return NOT_SLIDING, j
            flags.stand_in = True
    return FINE, 0


@inlined
def lacks_target(steps: Steps, i: int) -> bool:
    """Without its next_obs, only a terminated step has a known target."""
    return steps.flags[i].no_final and not steps.flags[i].terminated


@inlined
def obs_is_newest(steps: Steps, i: int, newest_rows: int, head: int, stack: int) -> bool:
    """Whether the obs of step i is the frames of a ring's newest rows, given by their address."""
    row_bytes = steps.rest.shape[1]
    for j in range(len(steps.leaves)):
        leaf = steps.leaves[j]
        for frame in range(leaf.stack):
            place = (head + stack - leaf.stack + frame) % stack if stack > 1 else 0
            row = newest_rows + place * row_bytes
            if not same_bytes(_obs(steps, j, i, frame), row + leaf.offset, leaf.frame_bytes):
                return False
    return True


@inlined
def obs_is_previous_next_obs(steps: Steps, i: int) -> bool:
    return _obs_is_next_obs(steps, i, i - 1)


@inlined
def _obs_is_next_obs(steps: Steps, i: int, other: int) -> bool:
    """Whether the obs of step i is the next_obs of step `other`."""
    for j in range(len(steps.leaves)):
        nbytes = steps.leaves[j].stack * steps.leaves[j].frame_bytes
        if not same_bytes(_obs(steps, j, i, 0), _next_obs(steps, j, other, 0), nbytes):
            return False
    return True


@inlined
def make_row(row: int, steps: Steps, i: int, rows_back: int) -> None:
    """Writes step i's own row to the address `row`, or one of the rows before it.

    Those have a frame of obs, and zeros. A leaf with a short stack has no frame in the oldest.
    """
    row_bytes = steps.rest.shape[1]
    if rows_back:
        zero_bytes(row, row_bytes)
    else:  # copy all around the first leaf, which is most of the row where it is the only one
        rest = address(steps.rest) + i * row_bytes
        start = steps.leaves[0].offset
        end = start + steps.leaves[0].frame_bytes
        copy_bytes(row, rest, start)
        copy_bytes(row + end, rest + end, row_bytes - end)
    for j in range(len(steps.leaves)):
        leaf = steps.leaves[j]
        if rows_back == 0:
            copy_bytes(row + leaf.offset, _next_obs(steps, j, i, leaf.stack - 1), leaf.frame_bytes)
        elif rows_back <= leaf.stack:
            frame = _obs(steps, j, i, leaf.stack - rows_back)
            copy_bytes(row + leaf.offset, frame, leaf.frame_bytes)


@inlined
def _obs(steps: Steps, j: int, i: int, frame: int) -> int:
    """The address of a frame of leaf j, in the obs of step i."""
    leaf = steps.leaves[j]
    return leaf.obs + (i * leaf.stack + frame) * leaf.frame_bytes


@inlined
def _next_obs(steps: Steps, j: int, i: int, frame: int) -> int:
    leaf = steps.leaves[j]
    first = leaf.final_obs if steps.flags[i].use_final_obs else leaf.next_obs
    first = leaf.obs if steps.flags[i].no_final else first
    return first + (i * leaf.stack + frame) * leaf.frame_bytes
