"""Stable-Baselines3's algorithms, and ours with the same arguments: steps a second."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness.timing import steps_per_second
from benchmarks.sb3_agents import Pong
from rlbuffers.adapters import sb3

_LIBRARIES = {"plain": stable_baselines3, "ours": sb3}
_SAC_GOAL, _SAC_STRETCH, _SAC_STEPS = 5000, 10_000, 300_000


def _pong(library: Any, device: str) -> Any:
    options = {"buffer_size": 80_000, "train_freq": 1, "gradient_steps": 4}
    return library.DQN("CnnPolicy", Pong(32), exploration_fraction=1e-9, device=device, **options)


def _default(algorithm: str, env: str, library: Any, device: str) -> Any:
    return getattr(library, algorithm)("MlpPolicy", env, device=device)


CASES: dict[str, Callable[[Any, str], Any]] = {
    "SAC, HalfCheetah": partial(_default, "SAC", "HalfCheetah-v5"),
    "TD3, HalfCheetah": partial(_default, "TD3", "HalfCheetah-v5"),
    "DDPG, HalfCheetah": partial(_default, "DDPG", "HalfCheetah-v5"),
    "DQN, CartPole": partial(_default, "DQN", "CartPole-v1"),
    "DQN, Pong": _pong,
}


def speeds(device: str) -> Iterator[dict[str, Any]]:
    torch.set_num_threads(1)
    for name, make in CASES.items():
        if (name, device) == ("DQN, Pong", "cpu"):
            continue
        models = {side: make(library, device) for side, library in _LIBRARIES.items()}
        for model in models.values():
            model.learn(140 + 12 * model.n_envs)  # past the start of learning, and the recording
        steps = {side: partial(go_on, model) for side, model in models.items()}
        yield {"kind": "plugin", "name": name, "device": device, "figures": steps_per_second(steps)}


def go_on(model: Any, steps: int) -> int:
    before = model.num_timesteps
    return model.learn(steps, reset_num_timesteps=False).num_timesteps - before


def sac_learning(seed: int = 0) -> Iterator[dict[str, Any]]:
    """Our SAC, set like `halfcheetah_sac`, until ten episodes without noise average 5,000."""
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high")
    options = {"learning_rate": 7e-4, "learning_starts": 5000, "gradient_steps": -1}
    model = sb3.SAC("MlpPolicy", make_vec_env("HalfCheetah-v5", 4), seed=seed, **options)
    envs, score = make_vec_env("HalfCheetah-v5", 10, seed=seed + 1), 0.0
    while score < _SAC_GOAL and model.num_timesteps < _SAC_STEPS:
        model.learn(_SAC_STRETCH, reset_num_timesteps=False)
        score = evaluate_policy(model, envs)[0]  # type: ignore[assignment]
        print(f"SAC scores {score:,.0f} after {model.num_timesteps:,} steps", flush=True)
    about = {"name": "SAC, HalfCheetah", "seed": seed, "steps": model.num_timesteps}
    yield {"kind": "plugin-learning", **about, "eval_return": float(score)}
