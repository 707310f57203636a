"""SB3's DQN on Pong, with only the buffer changed: python -m benchmarks.sb3_pong

Each side fills its buffer by playing, and is then timed while it learns, in turns. Memory is the
rise of resident memory while the model is made and its buffer filled, for each transition held.
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.timing import memory_bytes, print_machine, print_table
from rlbuffers.adapters.sb3 import ArenaReplayBuffer

ENVS = 32


class Pong(VecEnv):
    """ALE's vector environment as an SB3 one. It is much faster than SB3's chain of wrappers."""

    def __init__(self) -> None:
        self.envs = AtariVectorEnv("pong", ENVS, autoreset_mode="SameStep")
        super().__init__(ENVS, self.envs.single_observation_space, self.envs.single_action_space)

    def reset(self) -> Any:
        return self.envs.reset(seed=0)[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.envs.send(actions)

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, info = self.envs.recv()
        done = terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in range(ENVS)]
        for i in done.nonzero()[0]:
            infos[i] = {"terminal_observation": info["final_obs"][i]}
            infos[i]["TimeLimit.truncated"] = not terminated[i]
        return obs, reward, done, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs, attr_name)] * ENVS

    def close(self) -> None:
        self.envs.close()

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * ENVS

    def set_attr(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("ALE's environments have no attributes to set.")

    def env_method(self, *_: Any, **__: Any) -> list[Any]:
        raise NotImplementedError("ALE's environments have no methods to call.")


def filled(rows: int, **options: Any) -> tuple[DQN, float]:
    """A model with a full buffer, and the bytes that each transition takes."""
    envs = Pong()
    envs.reset()
    before = memory_bytes()
    model = DQN(
        "CnnPolicy", envs, buffer_size=rows, learning_starts=rows, train_freq=1, gradient_steps=4,
        seed=0, **options,
    )  # fmt: skip
    model.learn(rows)
    assert model.replay_buffer is not None
    return model, (memory_bytes() - before) / (model.replay_buffer.size() * ENVS)


def steps_per_second(model: DQN, batch_size: int, steps: int) -> float:
    model.batch_size, start = batch_size, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return steps / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=80_000)
    parser.add_argument("--steps", type=int, default=640, help="of each timed turn")
    arguments = parser.parse_args()
    print_machine()
    ours = {"replay_buffer_class": ArenaReplayBuffer, "replay_buffer_kwargs": {"frame_stack": 4}}
    warm, _ = filled(640, **ours)  # loads CUDA and the compilers
    for batch_size in (32, 256):
        steps_per_second(warm, batch_size, ENVS)
    models, sizes = zip(filled(arguments.rows), filled(arguments.rows, **ours), strict=True)

    def row(name: str, theirs: float, mine: float, gain: float) -> dict[str, str]:
        return {"": name, "SB3": f"{theirs:,.0f}", "arena": f"{mine:,.0f}", "gain": f"{gain:.2f}"}

    table = [row("bytes for each transition", *sizes, sizes[0] / sizes[1])]
    for batch_size in (32, 256):
        turns = [
            [steps_per_second(m, batch_size, arguments.steps) for m in models] for _ in range(5)
        ]
        theirs, mine = map(statistics.median, zip(*turns, strict=True))
        table.append(row(f"steps a second, batch {batch_size}", theirs, mine, mine / theirs))
    print_table(f"{ENVS} environments, 4 updates for each vector step", table)


if __name__ == "__main__":
    main()
