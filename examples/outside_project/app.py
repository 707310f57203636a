"""A Hydra app of your own that composes the `buffer` and `network` groups of rlbuffers:

python app.py buffer/sampler=prioritized buffer.capacity=1e4 network.hidden=[32]
"""

import gymnasium as gym
import hydra
from hydra.utils import instantiate
from omegaconf import DictConfig


@hydra.main("conf", "app", version_base="1.3")
def main(config: DictConfig) -> None:
    envs = gym.make_vec("CartPole-v1", 4)
    buffer = instantiate(config.buffer, envs)
    network = instantiate(config.network)(envs.single_observation_space)
    print(f"{buffer.capacity} rows, {buffer.sampler}, {network.out_features} features")


if __name__ == "__main__":
    main()
