"""What the Control Suite's frames cost to store and to make.

python -m benchmarks.frames.control_suite [TASK ...] [--renderer osmesa]
"""

import argparse
import itertools
import os
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.harness.processes import isolated
from benchmarks.harness.timing import machine, print_table, race
from rlbuffers import ReplayBuffer
from rlbuffers.envs import control_suite

_TASKS = ("cartpole-swingup", "reacher-easy", "cheetah-run", "walker-walk")
_REPEAT, _STACK, _SIZE, _SHADOW_SIZE = 2, 3, 84, 512


def _ours(task: str, renderer: str, shadow_size: int | None = None) -> gym.Env:
    options: Any = {"size": _SIZE, "shadow_size": shadow_size, "action_repeat": _REPEAT}
    return control_suite.make(f"dm_control/{task}-v0", cameras=0, renderer=renderer, **options)


def storing(task: str, renderer: str, episodes: int, rows: int) -> dict[str, Any]:
    """Records episodes of random actions, and adds them until the buffer was lapped twice."""
    with gym.wrappers.FrameStackObservation(_ours(task, renderer), _STACK) as env:
        env.action_space.seed(0)
        steps = []
        for seed in range(episodes):
            obs, _ = env.reset(seed=seed)
            truncated = False
            while not truncated:
                action = env.action_space.sample()
                next_obs, reward, terminated, truncated, _ = env.step(action)
                steps.append((obs, action, reward, next_obs, terminated, truncated))
                obs = next_obs
    make = partial(ReplayBuffer.for_env, env, rows, frame_stack=_STACK, n_step=3, device="cpu")
    buffers = {"raw": make(), "compressed": make(compress=True)}
    row: dict[str, Any] = {"task": task}
    for name, buffer in buffers.items():
        for step in itertools.islice(itertools.cycle(steps), 3 * rows):
            buffer.add(*step)
        row[f"bytes a step, {name}"] = f"{buffer.nbytes / len(buffer):,.0f}"
    times = race({name: partial(buffer.sample, 256) for name, buffer in buffers.items()}, 1.0)
    return row | {f"sample(256), {name}": time for name, time in times.items()}


def stepping(task: str, renderer: str) -> dict[str, Any]:
    """Both sides render on one thread. The plain one does so in this process."""
    os.environ |= {"MUJOCO_GL": renderer, "DISABLE_RENDER_THREAD_OFFLOADING": "1"}
    os.environ.setdefault("LP_NUM_THREADS", "0")
    from dm_control import suite

    plain = suite.load(*task.split("-"), task_kwargs={"random": 0})
    with _ours(task, renderer) as ours, _ours(task, renderer, _SHADOW_SIZE) as coarse:
        action = np.zeros(ours.action_space.shape, np.float32)
        plain.reset()
        for env in (ours, coarse):
            env.reset(seed=0)
        ours.action_space.seed(0)
        actions = [ours.action_space.sample() for _ in range(200)]
        changed = np.mean([(ours.step(a)[0] != coarse.step(a)[0]).any(-1) for a in actions])

        def step_plain() -> None:
            for _ in range(_REPEAT):
                plain.step(action)
            plain.physics.render(_SIZE, _SIZE, 0)

        sides = {"dm_control": step_plain, "ours": partial(ours.step, action)}
        times = race(sides | {"small shadow map": partial(coarse.step, action)}, 3.0, 30)
    return {"task": task} | times | {"pixels that it changes": f"{changed:.2%}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=_TASKS)
    parser.add_argument("--renderer", choices=("egl", "osmesa", "glfw"), default="egl")
    parser.add_argument("--episodes", type=int, default=2, help="to record of each task")
    parser.add_argument("--rows", type=int, default=20_000, help="of the buffers")
    given = parser.parse_args()
    print(isolated(machine))
    rows = [isolated(storing, t, given.renderer, given.episodes, given.rows) for t in given.tasks]
    print_table("Bytes for each step, and microseconds for a batch on the CPU", rows)
    rows = [isolated(stepping, task, given.renderer) for task in given.tasks]
    print_table("Two steps and one frame, in microseconds", rows)


if __name__ == "__main__":
    main()
