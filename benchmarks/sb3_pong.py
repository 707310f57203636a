"""SB3's DQN on Pong, with only the buffer changed: python -m benchmarks.sb3_pong

Each side fills its buffer by playing, and is then timed while it learns, in turns. Memory is the
rise of resident memory while the model is made and its buffer filled, for each transition held.
"""

import argparse
import statistics
import time
from typing import Any

from stable_baselines3 import DQN

from benchmarks.harness.timing import machine, memory_bytes, print_table
from benchmarks.sb3_agents import Pong
from rlbuffers.adapters.sb3 import ArenaReplayBuffer

ENVS = 32


def filled(rows: int, **options: Any) -> tuple[DQN, float]:
    """A model with a full buffer, and the bytes that each transition takes."""
    envs = Pong(ENVS)
    envs.reset()
    before = memory_bytes()
    model = DQN(
        "CnnPolicy",
        envs,
        buffer_size=rows,
        learning_starts=rows,
        train_freq=1,
        gradient_steps=4,
        seed=0,
        **options,
    )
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
    print(machine())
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
