"""Frames of Atari games under random play, as workloads and as steps of many environments."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness.workloads import ATARI_FIELDS, EPISODE, Workload

# Still screens, mazes, shooters, and games in which the whole screen scrolls.
GAMES = (
    *("pong", "breakout", "ms_pacman", "seaquest", "space_invaders"),
    *("qbert", "montezuma_revenge", "enduro", "riverraid", "battle_zone"),
)
ENVS = 32


def recorded(game: str, steps: int, emulators: int = 1) -> np.ndarray:
    """[emulators * steps, 84, 84]: the frames of each emulator in turn, over many episodes."""
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv(game, emulators, stack_num=1)
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(envs.single_action_space.n, size=(steps, emulators))
    return np.stack([envs.step(action)[0] for action in actions], 1).reshape(-1, 84, 84)


def workload(game: str, rows: int) -> Workload:
    return Workload(game, *ATARI_FIELDS, rows, [256], frames=recorded(game, EPISODE))


def played(frames: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """The arguments of `add`, without end. Each of 32 environments starts at another frame."""
    window = np.arange(ENVS)[:, None] * (len(frames) // ENVS) + np.arange(4)
    zeros, obs = np.zeros(ENVS, np.int64), frames[window]
    for step in itertools.count(1):
        next_obs = frames[(window + step) % len(frames)]
        yield obs, zeros, zeros, next_obs, zeros, np.full(ENVS, step % EPISODE == 0)
        obs = next_obs
