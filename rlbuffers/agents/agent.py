"""`Agent`: what the trainer asks of an algorithm."""

from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from rlbuffers.memory.nest import Nest
from rlbuffers.replay.batch import Batch


class Agent(nn.Module):
    """Subclass this, and write `act` and `update`.

    The trainer builds an agent with the keywords `observation_space` and `action_space` (of one
    environment), `network` if it takes one, and the keys of its YAML file. Whatever is to survive
    a resume must be in the `state_dict` or in an optimiser.
    """

    # True asks for `act` and `update` to go through `capture`, which checks them like any function.
    # A subclass that defines either must ask again.
    capturable: bool = False

    # True declares that `on_step`, `next_variant` and the environments change no Python value that
    # `act` or any variant of `update` reads, but for learning rates. Replays then check few guards
    # between one chart and the next. It is never inherited: any method or hook of a subclass may
    # break it, and a broken promise gives wrong replays until the next check.
    steady: bool = False

    # If set, `update` gets sequences of this many steps, [B, T, ...], and not transitions. Their
    # field `state` is what `act` was given at each step.
    sequence_length: int | None = None

    # The keywords of `ReplayBuffer.sample_sequences`, such as {"layout": "arrival"}.
    sequence_options: Mapping[str, Any] = MappingProxyType({})

    # Fields to keep beside each step, by name. `act` may give their values; else they are zeros.
    extra_fields: Mapping[str, Nest] = MappingProxyType({})

    # Where a Huber loss turns linear. The trainer sets it to a `LossAdjusted`'s `min_priority`.
    huber_threshold: float = 1.0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        nearest = next(c for c in cls.__mro__ if {"act", "update", "capturable"} & vars(c).keys())
        if "capturable" not in vars(nearest):
            cls.capturable = False
        cls.steady = vars(cls).get("steady", False)

    def initial_state(self, num_envs: int) -> Any:
        """The recurrent state before any step, a tensor [N, ...] or a nest of them; else None."""
        return None

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Any, ...]:
        """Actions [N, ...] for the observations [N, ...], and the next state. Runs without grad.

        `is_first` [N] is true where an episode starts. `state` still holds what the last episode
        left there, so the agent decides what to forget. A third result may be a dict with values
        [N, ...] for some of the `extra_fields`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act().")

    def update(self, batch: Batch) -> dict[str, Any]:
        """Takes one learning step, optimisers included, and returns tensors by name.

        Scalars are charted under `losses/`. `td_error`, [B], gives priorities; for a sequence,
        that of its first step. `write_back` is a dict of new values for extras, `state` or
        `reward`, each shaped as in the batch, for the buffer to keep under the batch's keys.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update().")

    def next_variant(self) -> Mapping[str, Hashable]:
        """The keywords for the next `update`, such as whether a delayed step is due.

        The trainer calls this once before each update, outside any graph, and then calls
        `update(batch, **variant)`. Each distinct variant has a graph of its own, and may return its
        own set of scalars.
        """
        return {}

    def optimizers(self) -> list[Optimizer]:
        """All optimisers, always in one order. The trainer saves them and averages their gradients.

        By default, those that are attributes of the agent, alone or in a list, tuple or dict.
        """
        candidates: list[Any] = []
        for value in vars(self).values():
            if isinstance(value, dict):
                candidates.extend(value.values())
            elif isinstance(value, list | tuple):
                candidates.extend(value)
            else:
                candidates.append(value)
        return list(dict.fromkeys(each for each in candidates if isinstance(each, Optimizer)))

    def on_step(self, env_steps: int) -> None:
        """Called before each vector step, outside any graph: the place for schedules."""
