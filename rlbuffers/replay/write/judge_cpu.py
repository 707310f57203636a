"""How Numba kernels read staged steps: checking them, judging their outcome, and making rows."""

from typing import Any, NamedTuple

import numpy as np

from rlbuffers.replay.jit import address, copy_bytes, inlined, same_bytes, zero_bytes
from rlbuffers.replay.layout.index import LIVE, STAND_IN, TERMINATED, TRUNCATED
from rlbuffers.replay.layout.tree import HIGHEST
from rlbuffers.replay.write.outcome import (
    BAD,
    BAD_VALUE,
    CONTINUES,
    FILLER_ANYWHERE,
    FILLER_AT_FINAL,
    FILLER_LIKE,
    FILLER_SHIFT,
    NO_FAULT,
    NOT_SLIDING,
    RESTARTS,
    STEPPED,
)
from rlbuffers.replay.write.step import NUMBER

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

# The single values of a step.
SCALARS = np.dtype(
    [
        ("terminated", np.bool_),
        ("truncated", np.bool_),
        ("use_final_obs", np.bool_),  # in the place of next_obs
        ("no_final", np.bool_),  # the step ends its episode, and its next_obs is not known
        ("is_masked", np.bool_),  # the environment did not step
        ("is_filler", np.bool_),  # found by `check`: it only resets, under next-step autoreset
        ("stand_in", np.bool_),  # found by `check`
        ("has_priority", np.bool_),
        ("fault", np.int32),  # of staging, and then of `check`
        ("next_obs_fault", np.int32),  # it counts only if next_obs is used
        ("priority", np.float64),
    ],
    align=True,
)

# The values of `autoreset`, as kernels take them. Whole episodes are written as SAME_STEP.
NO_AUTORESET, NEXT_STEP, SAME_STEP = range(3)
AUTORESETS = {None: NO_AUTORESET, "next_step": NEXT_STEP, "same_step": SAME_STEP}


class StagedSteps(NamedTuple):
    """The arguments of one `add`, as they are stored. Observations may be the caller's memory."""

    leaves: np.ndarray  # [leaves of obs] OBS_LEAF
    rest: np.ndarray  # [n, row_bytes] uint8: rows with the action and extras
    floats: np.ndarray  # [n, record_floats] float32: the rewards, and then the discounts
    scalars: np.ndarray  # [n] SCALARS
    rewards: int  # how many a step has


@inlined
def check(
    steps: StagedSteps, rings: np.ndarray, newest_rows: np.ndarray, envs: np.ndarray, autoreset: int
) -> int:
    """Finds each step's fault, and returns the position of the first that has one, or -1.

    Step i is for the ring of `envs[i]`. A step that is left out anyway has no fault.
    """
    first = -1
    for i, env in enumerate(envs):
        scalars = steps.scalars[i]
        filler = rings[env].filler if autoreset == NEXT_STEP else 0
        scalars.is_filler = filler == FILLER_ANYWHERE
        if filler == FILLER_AT_FINAL:
            scalars.is_filler = _obs_is_newest(steps, i, newest_rows, env, rings[env].head)
        matters = not (scalars.is_masked or scalars.is_filler or _lacks_target(scalars))
        scalars.fault = _fault(steps, i) if matters else NO_FAULT
        if scalars.fault != NO_FAULT and first < 0:
            first = i
    return first


@inlined
def judge(
    steps: StagedSteps,
    i: int,
    ring: Any,
    newest_rows: np.ndarray,
    env: int,
    is_open: bool,
    autoreset: int,
) -> int:
    """The outcome of step i, which `check` has seen. Unless `is_open`, it continues no episode."""
    scalars = steps.scalars[i]
    if scalars.is_masked:
        return 0
    if scalars.is_filler:
        return STEPPED
    ends = scalars.terminated or scalars.truncated
    is_kept = scalars.fault == NO_FAULT and not _lacks_target(scalars)
    outcome = STEPPED | BAD * (scalars.fault != NO_FAULT)
    if ends and autoreset == NEXT_STEP:
        keeps_final = is_kept and not scalars.stand_in
        outcome |= (FILLER_AT_FINAL if keeps_final else FILLER_ANYWHERE) << FILLER_SHIFT
    if not is_kept:
        return outcome

    outcome |= LIVE | STAND_IN * scalars.stand_in
    outcome |= TERMINATED if scalars.terminated else TRUNCATED * scalars.truncated
    if is_open and _obs_is_newest(steps, i, newest_rows, env, ring.head):
        outcome |= CONTINUES
    if autoreset == NO_AUTORESET and ring.open_steps == 0 and ring.head > 0:
        outcome |= RESTARTS
        if (
            not ends
            and _is_idle(steps, i)
            and _obs_is_newest(steps, i, newest_rows, env, ring.head)
        ):
            outcome |= FILLER_LIKE
    return outcome


@inlined
def priority_of(steps: StagedSteps, i: int) -> float:
    return steps.scalars[i].priority if steps.scalars[i].has_priority else HIGHEST


@inlined
def floats_of(steps: StagedSteps, i: int) -> int:
    """The address of step i's rewards and discounts."""
    return address(steps.floats) + i * steps.floats.strides[0]


@inlined
def make_row(row: int, steps: StagedSteps, i: int, rows_back: int) -> None:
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
def _fault(steps: StagedSteps, i: int) -> int:
    scalars = steps.scalars[i]
    if scalars.fault != NO_FAULT:
        return scalars.fault
    if scalars.next_obs_fault != NO_FAULT and not scalars.use_final_obs:
        return scalars.next_obs_fault
    for j in range(steps.rewards):
        if not np.isfinite(steps.floats[i, j]):
            return BAD_VALUE + NUMBER.reward
    for j in range(steps.rewards, steps.floats.shape[1]):
        if not 0 <= steps.floats[i, j] <= 1:
            return BAD_VALUE + NUMBER.discount
    if not 0 <= scalars.priority < np.inf:
        return BAD_VALUE + NUMBER.priority
    scalars.stand_in = scalars.no_final
    for j in range(len(steps.leaves)):
        shared = (steps.leaves[j].stack - 1) * steps.leaves[j].frame_bytes
        if shared and not same_bytes(_obs(steps, j, i, 1), _next_obs(steps, j, i, 0), shared):
            if not scalars.terminated:
                return NOT_SLIDING + j
            scalars.stand_in = True
    return NO_FAULT


@inlined
def _lacks_target(scalars: Any) -> bool:
    """Without its next_obs, only a terminated step has a known target."""
    return scalars.no_final and not scalars.terminated


@inlined
def _is_idle(steps: StagedSteps, i: int) -> bool:
    """Whether step i changes the observation and has no reward, as a filler does."""
    for j in range(steps.rewards):
        if steps.floats[i, j] != 0:
            return False
    for j in range(len(steps.leaves)):
        nbytes = steps.leaves[j].stack * steps.leaves[j].frame_bytes
        if not same_bytes(_obs(steps, j, i, 0), _next_obs(steps, j, i, 0), nbytes):
            return True
    return False


@inlined
def _obs_is_newest(
    steps: StagedSteps, i: int, newest_rows: np.ndarray, env: int, head: int
) -> bool:
    """Whether the obs of step i is the frames of the ring's newest rows."""
    stack, row_bytes = newest_rows.shape[1:]
    for j in range(len(steps.leaves)):
        leaf = steps.leaves[j]
        for frame in range(leaf.stack):
            place = (head + stack - leaf.stack + frame) % stack if stack > 1 else 0
            row = address(newest_rows) + (env * stack + place) * row_bytes
            if not same_bytes(_obs(steps, j, i, frame), row + leaf.offset, leaf.frame_bytes):
                return False
    return True


@inlined
def _obs(steps: StagedSteps, j: int, i: int, frame: int) -> int:
    """The address of a frame of leaf j, in the obs of step i."""
    leaf = steps.leaves[j]
    return leaf.obs + (i * leaf.stack + frame) * leaf.frame_bytes


@inlined
def _next_obs(steps: StagedSteps, j: int, i: int, frame: int) -> int:
    leaf = steps.leaves[j]
    first = leaf.final_obs if steps.scalars[i].use_final_obs else leaf.next_obs
    first = leaf.obs if steps.scalars[i].no_final else first
    return first + (i * leaf.stack + frame) * leaf.frame_bytes
