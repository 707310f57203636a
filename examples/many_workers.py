"""Four processes feed one buffer, with nothing but `multiprocessing`."""

import multiprocessing
from multiprocessing.queues import Queue

import gymnasium as gym

from rlbuffers import Recorder, ReplayBuffer

WORKERS, ENVS, CHUNKS = 4, 2, 20


def work(number: int, queue: Queue) -> None:
    envs = gym.make_vec("CartPole-v1", ENVS)
    recorder = Recorder.for_env(envs)
    obs, _ = envs.reset(seed=number * ENVS)
    for _ in range(CHUNKS):
        for _ in range(50):
            action = envs.action_space.sample()
            next_obs, reward, terminated, truncated, info = envs.step(action)
            recorder.add(obs, action, reward, next_obs, terminated, truncated, info=info)
            obs = next_obs
        queue.put((number, recorder.take()))


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    queue = context.Queue(maxsize=2 * WORKERS)  # workers wait while the learner is behind
    for number in range(WORKERS):
        context.Process(target=work, args=(number, queue), daemon=True).start()

    buffer = ReplayBuffer.for_env(
        gym.make_vec("CartPole-v1", ENVS), 100_000, num_envs=WORKERS * ENVS
    )
    for _ in range(WORKERS * CHUNKS):
        number, chunk = queue.get(timeout=120)
        buffer.extend(chunk, env_ids=range(number * ENVS, (number + 1) * ENVS))
        batch = buffer.sample(64)  # learn from it here

    print("mean episode length:", len(buffer) / buffer.stats()["episodes"])
