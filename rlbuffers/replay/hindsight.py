"""Hindsight experience replay (Andrychowicz et al. 2017): relabels goals at sample time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rlbuffers.checks import real_number
from rlbuffers.memory.field import Field
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.layout import spec
from rlbuffers.replay.layout.schema import Leaf, Schema

STRATEGIES = {"future": spec.FUTURE, "final": spec.FINAL, "episode": spec.EPISODE}

GoalFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Hindsight:
    """Gives a share `ratio` of the drawn transitions a goal that their episode achieved.

    reward_fn, terminated_fn: take `next_obs["achieved_goal"]` and the new goal, each [B, ...] on
        the batch's device, and return [B] (the reward's shape, for a vector). A step that
        terminated without reaching its goal, as in a crash, terminates under any goal. Without
        `terminated_fn`, no other relabelled step does.
    strategy: the goal is what was achieved after this step or a later one ("future"), after the
        last ("final"), or after any that the buffer still holds ("episode").
    """

    reward_fn: GoalFunction
    terminated_fn: GoalFunction | None = None
    strategy: str = "future"
    ratio: float = 0.8

    def __post_init__(self) -> None:
        if not callable(self.reward_fn):
            raise ValueError(f"reward_fn must be a function, but is {self.reward_fn!r}.")
        if self.terminated_fn is not None and not callable(self.terminated_fn):
            raise ValueError(f"terminated_fn must be a function, but is {self.terminated_fn!r}.")
        if self.strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {list(STRATEGIES)}, not {self.strategy!r}.")
        object.__setattr__(self, "ratio", real_number(self.ratio, "ratio", 0, 1))

    def apply(self, batch: Batch) -> Batch:
        """Finishes a batch whose plan chose goals. An adapter may do so by its library's rule."""
        return relabel(batch, self)


def goal_leaf(schema: Schema) -> Leaf:
    """The leaf that goals are read from, once the two goal fields are seen to match."""
    obs = schema.nests["obs"]
    parts = obs if isinstance(obs, Mapping) else {}
    achieved, desired = parts.get("achieved_goal"), parts.get("desired_goal")
    if not isinstance(achieved, Field) or not isinstance(desired, Field):
        raise ValueError(
            f'Hindsight needs obs to be a dict with the fields "achieved_goal" and '
            f'"desired_goal", but it is {obs}.'
        )
    shared = ("shape", "dtype", "stack", "stack_axis")
    if any(getattr(achieved, name) != getattr(desired, name) for name in shared):
        raise ValueError(
            f"Hindsight puts an achieved_goal in the place of a desired_goal, so they must be "
            f"alike, but they are {achieved} and {desired}."
        )
    return next(leaf for leaf in schema.leaves["obs"] if leaf.name == "obs.achieved_goal")


def take_goals(batch: Batch) -> tuple[Tensor, Tensor]:
    """Removes from a batch the goals that its plan chose, and the mask of the steps with one."""
    return batch.__dict__.pop("_goal"), batch.__dict__.pop("_relabelled")


def relabel(batch: Batch, hindsight: Hindsight) -> Batch:
    """Finishes, in place, a batch whose plan chose goals. It never waits for the GPU."""
    goal, chosen = take_goals(batch)

    def replace(old: Tensor, new: Tensor) -> None:
        torch.where(chosen.view(-1, *[1] * (old.dim() - 1)), new, old, out=old)

    def call(name: str, desired: Tensor, like: Tensor) -> Tensor:
        return checked_call(hindsight, name, achieved, desired, like)

    achieved, desired = batch.next_obs["achieved_goal"], batch.next_obs["desired_goal"]
    if hindsight.terminated_fn is None:
        differs = batch.reward != call("reward_fn", achieved, batch.reward)
        missed = differs if differs.dim() == 1 else differs.flatten(1).any(1)
    else:
        missed = ~call("terminated_fn", desired, batch.terminated)
    terminated = batch.terminated & missed

    for obs in (batch.obs, batch.next_obs):
        # `goal` is one frame, [B, outer, 1, inner]. A stacked goal repeats it.
        replace(obs["desired_goal"].view(*goal.shape[:2], -1, goal.shape[3]), goal)
    replace(batch.reward, call("reward_fn", desired, batch.reward))
    if hindsight.terminated_fn is not None:
        terminated |= call("terminated_fn", desired, terminated)
    replace(batch.terminated, terminated)
    # The plan leaves a relabelled step's discount as if it went on.
    batch.discount.view(len(chosen), -1).masked_fill_(batch.terminated[:, None], 0)
    batch.truncated.masked_fill_(batch.terminated, False)
    return batch


def checked_call(
    hindsight: Hindsight, name: str, achieved: Tensor, desired: Tensor, like: Tensor
) -> Tensor:
    """What the function of that name gives, with the type and the device of `like`."""
    result = getattr(hindsight, name)(achieved, desired)
    if not isinstance(result, Tensor) or result.shape != like.shape:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{name} must return a tensor of shape {tuple(like.shape)}, not {got}.")
    return result.detach().to(like.device, like.dtype)
