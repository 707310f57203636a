"""A run's `Hindsight`: by default the task's own functions, and always held against real steps."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from rlbuffers.envs.rollout import ArrayRollout
from rlbuffers.envs.vector import AsNumpy
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.hindsight import Hindsight, checked_call, goal_leaf
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.training.config import typed
from rlbuffers.training.config.envs import opened, tensor_device
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import UsageError

_OWN, _REACHED = "env", "reached"  # in the config, in place of a function's name
_REAL_STEPS = 500


@dataclasses.dataclass(frozen=True)
class _OwnFunction:
    """An environment's `compute_reward` or `compute_terminated`, which work on NumPy arrays."""

    compute: Callable[[Any, Any, Any], Any]
    takes_batches: bool

    def __call__(self, achieved: Tensor, desired: Tensor) -> Tensor:
        goals = achieved.numpy(force=True), desired.numpy(force=True)
        infos: list[dict[str, Any]] = [{}] * len(achieved)
        if self.takes_batches:
            return torch.as_tensor(np.asarray(self.compute(*goals, infos)))
        return torch.from_numpy(np.fromiter(map(self.compute, *goals, infos), bool))


@dataclasses.dataclass(frozen=True)
class _Clipped:
    reward_fn: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, achieved: Tensor, desired: Tensor) -> Tensor:
        return self.reward_fn(achieved, desired).float().clamp(-1, 1)


@dataclasses.dataclass(frozen=True)
class _Reached:
    """Whether a goal pays as much as hitting it exactly would."""

    reward_fn: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, achieved: Tensor, desired: Tensor) -> Tensor:
        same = self.reward_fn(achieved, desired) == self.reward_fn(achieved, achieved)
        return same.reshape(len(same), -1).all(1)


def relabelling(
    config: RunConfig, device: torch.device, stack: contextlib.ExitStack
) -> Hindsight | None:
    if (node := config.buffer.get("relabel")) is None:
        return None
    if isinstance(node, str):
        raise UsageError(f"A relabel is chosen with a slash: buffer/relabel={node}")
    # The environment must be in this process, for its functions to be called.
    how = "native" if config.env.vectorization == "native" else "sync"
    envs = stack.enter_context(opened(dataclasses.replace(config.env, vectorization=how), 1))  # type: ignore[arg-type]
    if (theirs := tensor_device(config.env, envs)) is not None:
        envs = AsNumpy(envs, theirs)
    steps = ReplayBuffer.for_env(envs, 8 * _REAL_STEPS, device="cpu", missing_final="drop")
    goal_leaf(Schema(steps.fields))  # refuses a task without goals

    own = dict(_own_functions(node, envs, config.env.id))
    hindsight = typed.build(
        {k: v for k, v in node.items() if k not in own}, "buffer.relabel", **own
    )
    if config.env.clip_rewards:
        hindsight = dataclasses.replace(hindsight, reward_fn=_Clipped(hindsight.reward_fn))
    rollout = ArrayRollout(envs, steps, clip_rewards=config.env.clip_rewards)
    rollout.reset(seed=0)
    for _ in range(_REAL_STEPS):
        rollout.step(rollout.random_actions())
        rollout.store()
    return _verified(hindsight, steps, config, device)


def on_host(hindsight: Hindsight | None) -> bool:
    """Whether a draw needs NumPy, and so cannot be captured."""
    functions = [hindsight.reward_fn, hindsight.terminated_fn] if hindsight else []
    inner = [each.reward_fn if isinstance(each, _Clipped) else each for each in functions]
    return any(isinstance(each, _OwnFunction) for each in inner)


def _own_functions(node: dict[str, Any], envs: VectorEnv, name: str) -> Iterator[tuple[str, Any]]:
    def method(attribute: str) -> Any:
        vector: Any = envs.unwrapped
        if not hasattr(vector, "envs"):
            return getattr(vector, attribute, None)
        first = vector.envs[0]
        return first.get_wrapper_attr(attribute) if first.has_wrapper_attr(attribute) else None

    def is_asked_for(key: str) -> bool:
        value = node.get(key)
        return (value.get("path") if isinstance(value, dict) else value) == _OWN

    if is_asked_for("reward_fn"):
        if (compute := method("compute_reward")) is None:
            raise UsageError(
                f"Hindsight needs the reward for any goal, and {name} has no compute_reward. Name "
                f"a function of your own in buffer.relabel.reward_fn.path."
            )
        yield "reward_fn", _OwnFunction(compute, takes_batches=True)
    if node.get("terminated_fn") == _REACHED:
        yield "terminated_fn", None  # `_verified` makes it from the reward function
    elif is_asked_for("terminated_fn"):
        # Gymnasium-Robotics' mazes give one answer for a whole batch.
        compute = method("compute_terminated")
        yield "terminated_fn", compute and _OwnFunction(compute, takes_batches=False)


def _verified(
    hindsight: Hindsight, steps: ReplayBuffer, config: RunConfig, device: torch.device
) -> Hindsight:
    real = steps.get(steps.keys())
    goals = [real.next_obs[key].to(device) for key in ("achieved_goal", "desired_goal")]

    def refuse(name: str, like: Tensor, is_wrong: Callable[[Tensor], Tensor], way: str) -> None:
        value = config.buffer["relabel"][name]
        setting = f"buffer.relabel.{name}" + (".path" if isinstance(value, dict) else "")
        subject = f"{setting}={value.get('path') if isinstance(value, dict) else value}"
        try:
            given = checked_call(hindsight, name, goals[0], goals[1], like)
        except Exception as error:
            raise UsageError(
                f"{subject} fails on a batch of goals of {config.env.id}: {error!r}. {way}"
            ) from error
        if len(wrong := is_wrong(given).reshape(len(like), -1).any(1).nonzero()[:, 0]):
            raise UsageError(
                f"{subject} contradicts {len(wrong)} of {len(like)} real steps of {config.env.id}. "
                f"It gives {given[wrong[0]].tolist()} where the step had "
                f"{like[wrong[0]].tolist()}. {way}"
            )

    refuse(
        "reward_fn",
        real.reward,
        lambda given: ~given.isclose(real.reward, rtol=1e-3, atol=1e-4),
        "Name a function that gives the rewards as they are after env.wrappers and "
        "env.action_repeat; path=env takes the task's compute_reward.",
    )
    reached = _Reached(hindsight.reward_fn)(*goals).cpu()
    ends_at_goals = bool(reached.any() and real.terminated[reached].all())
    asked = config.buffer["relabel"].get("terminated_fn")
    must_infer = asked == _OWN and hindsight.terminated_fn is None
    if must_infer and not reached.any():
        raise UsageError(
            f"Hindsight must know whether reaching a goal ends an episode of {config.env.id}. It "
            f"has no compute_terminated, and {_REAL_STEPS} random steps reached no goal. Set "
            f"buffer.relabel.terminated_fn to reached if it does, or to null if not."
        )
    if asked == _REACHED or (must_infer and ends_at_goals):
        hindsight = dataclasses.replace(hindsight, terminated_fn=_Reached(hindsight.reward_fn))
    if hindsight.terminated_fn is not None:
        refuse(
            "terminated_fn",
            real.terminated,
            lambda given: (given & ~real.terminated) | (~given & reached & ends_at_goals),
            "Name one that says where the task ends; env takes the task's compute_terminated.",
        )
    return hindsight
