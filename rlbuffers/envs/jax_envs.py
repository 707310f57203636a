"""Brax and MuJoCo Playground, as Gymnasium vector environments that give torch tensors.

Their own wrappers reset an environment without keeping its final observation, so this one resets
them itself. As there, an environment starts each episode from the state that `reset` gave it.
"""

import os
from typing import Any

# JAX would otherwise take three quarters of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from rlbuffers.checks import whole_number


def brax(
    name: str, num_envs: int, *, episode_length: int = 1000, action_repeat: int = 1, **options: Any
) -> "JaxEnvs":
    """`options` go to the environment's class, as `backend` does."""
    from brax import envs

    try:
        env = envs.get_environment(name, **options)
    except KeyError:
        raise ValueError(f"Brax has no environment {name!r}. Its names are like 'ant'.") from None
    return JaxEnvs(env, num_envs, episode_length, action_repeat)


def playground(name: str, num_envs: int, **options: Any) -> "JaxEnvs":
    """`options` replace entries of the environment's config, as `episode_length` does."""
    from mujoco_playground import registry

    config = registry.get_default_config(name)
    try:
        config.lock().update_from_flattened_dict(options)
    except KeyError as error:
        raise ValueError(f"{name} has no such option: {error}") from None
    env = registry.load(name, config.unlock())
    # On a GPU, JAX's default is TF32, which Playground's README says can make training unstable.
    precision = jax.config.jax_default_matmul_precision or "highest"
    return JaxEnvs(env, num_envs, config.episode_length, config.action_repeat, precision)


class JaxEnvs(gym.vector.VectorEnv):
    """`env` has `reset(key)` and `step(state, action)` for one environment, and `action_size`.

    Tensors are on torch's current GPU if JAX has one, else on the CPU. Both functions are compiled
    here. An episode whose observation is not finite is truncated. `matmul_precision` is JAX's, and
    applies to these two functions alone.
    """

    steps_in_halves = True  # a rollout may call `send` and `recv` in place of `step`

    def __init__(
        self,
        env: Any,
        num_envs: int,
        episode_length: int,
        action_repeat: int = 1,
        matmul_precision: str | None = None,
    ) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = whole_number(num_envs, "num_envs", 1)
        self._env = env
        self._episode_length = whole_number(episode_length, "episode_length", 1)
        self._action_repeat = whole_number(action_repeat, "action_repeat", 1)
        self._precision = matmul_precision or jax.config.jax_default_matmul_precision
        on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
        self._jax_device = jax.devices()[torch.cuda.current_device()] if on_gpu else _cpu()
        self._reset = jax.jit(self._reset_all)
        self._step = jax.jit(self._step_all)

        obs, _ = self.reset(seed=0)
        self.single_observation_space = _space_of(obs)
        self.single_action_space = gym.spaces.Box(-1, 1, (env.action_size,))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        device = jax.tree.leaves(obs)[0].device
        self.step(torch.zeros(self.num_envs, env.action_size, device=device))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        key = jax.device_put(jax.random.PRNGKey(self.np_random.integers(2**31)), self._jax_device)
        self._first, self._steps = self._reset(key)
        self._state = self._first
        # The tensors share JAX's memory, and later episodes start from it. The caller gets copies.
        return jax.tree.map(torch.clone, _as_tensors(self._state.obs)), {}

    def step(self, actions: Any) -> Any:
        self.send(actions)
        return self.recv()

    def send(self, actions: torch.Tensor) -> None:
        """Queues a step on JAX's stream, after the torch work that is queued so far."""
        # Kept until the next step, or torch could use its memory again before JAX has read it.
        self._actions = actions.detach().float().contiguous()
        given = jnp.from_dlpack(self._actions, device=self._jax_device)
        self._state, self._steps, self._result = self._step(
            self._first, self._state, self._steps, given
        )

    def recv(self) -> Any:
        """Makes torch's stream wait for that step. On a GPU, the host does not wait."""
        obs, reward, terminated, truncated, final_obs = _as_tensors(self._result)
        return obs, reward, terminated, truncated, {"final_obs": final_obs}

    def _reset_all(self, key: Any) -> tuple[Any, Any]:
        with jax.default_matmul_precision(self._precision):
            state = jax.vmap(self._env.reset)(jax.random.split(key, self.num_envs))
        # A step turns weak types into strong ones, and would then be compiled a second time.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), state)
        return state, jnp.zeros(self.num_envs, jnp.int32)

    def _step_all(self, first: Any, state: Any, steps: Any, actions: Any) -> tuple[Any, ...]:
        reward, terminated = jnp.zeros(self.num_envs), jnp.zeros(self.num_envs, bool)
        for _ in range(self._action_repeat):
            with jax.default_matmul_precision(self._precision):
                state = jax.vmap(self._env.step)(state, actions)
            reward += jnp.where(terminated, 0, state.reward)
            terminated |= state.done != 0
        steps += self._action_repeat
        leaves = [leaf.reshape(self.num_envs, -1) for leaf in jax.tree.leaves(state.obs)]
        finite = jnp.isfinite(jnp.concatenate(leaves, 1)).all(1)
        truncated = ((steps >= self._episode_length) | ~finite) & ~terminated
        ended = terminated | truncated

        def restart(start: Any, leaf: Any) -> Any:
            if leaf.shape[:1] != ended.shape:  # all environments share it
                return leaf
            return jnp.where(ended.reshape(-1, *[1] * (leaf.ndim - 1)), start, leaf)

        following = jax.tree.map(restart, first, state)
        if "rng" in state.info:  # or each episode would get the same commands and pushes
            following.info["rng"] = state.info["rng"]
        result = (following.obs, reward, terminated, truncated, state.obs)
        return following, jnp.where(ended, 0, steps), result


def _cpu() -> Any:
    return jax.devices("cpu")[0]


def _as_tensors(arrays: Any) -> Any:
    return jax.tree.map(torch.from_dlpack, arrays)


def _space_of(obs: Any) -> gym.Space:
    if isinstance(obs, torch.Tensor):
        return gym.spaces.Box(-np.inf, np.inf, obs.shape[1:])
    return gym.spaces.Dict({key: _space_of(part) for key, part in obs.items()})
