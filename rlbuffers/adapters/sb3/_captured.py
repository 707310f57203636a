"""`CapturedAlgorithm`: what the algorithms share. It replays the update and the policy."""

import threading
import types
import warnings
import weakref
from abc import abstractmethod
from collections import OrderedDict
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from torch import Tensor
from torch.optim import Optimizer

from rlbuffers.adapters.sb3._acting import Acting
from rlbuffers.adapters.sb3._buffer import ArenaReplayBuffer, Weighted
from rlbuffers.adapters.sb3._normalization import Normalization, is_standard, with_normalized_obs
from rlbuffers.adapters.sb3._sde import draw_noise_in_place
from rlbuffers.adapters.sb3._setup import OwnsBuffer
from rlbuffers.adapters.sb3._updates import Update
from rlbuffers.graphs.captured import Captured, should_compile
from rlbuffers.graphs.sums import Names, Sums
from rlbuffers.memory.pinning import resolve_device

_GRAPHS = "_rlbuffers_graphs"
_DICTS = (dict, OrderedDict)
_USUAL_EPISODE = 1000  # steps


class _Graphs:
    """They hold their model weakly, so that dropping it frees its buffer at once."""

    def __init__(self, model: Any, learn: Any, draw_and_learn: Any) -> None:
        self.model = weakref.ref(model)
        self.device = resolve_device(model.device)
        self._updates = learn.__func__, draw_and_learn.__func__
        self._compiles: bool | None = None
        self.updates_asked_for = 0.0  # by all calls of `learn`
        self.acting = Acting(weakref.proxy(model), self.device, partial(self._captured, "predict"))
        self.choose_updates(model.compile)
        self.losses = Sums(self.device)
        self.unlogged: set[Names] = set()  # of the sums that the logger has yet to get
        self.training_thread = 0  # others may predict meanwhile
        self.acts_next = False  # the next update is one of `learn`, which then takes an action
        self.warned = False

    def choose_updates(self, compile: bool | None) -> None:
        """Makes `learn` and `draw_and_learn` anew if the model's `compile` now asks otherwise."""
        compiles = should_compile(compile, self.device, self.updates_asked_for)
        if compiles is not self._compiles:
            self._compiles = compiles
            methods = (types.MethodType(x, weakref.proxy(self.model())) for x in self._updates)
            self.learn, self.draw_and_learn = (
                self._captured("train", method, compiles) for method in methods
            )

    def _captured(self, name: str, method: Any, compile: bool = False) -> Any:
        name = f"{type(self.model()).__name__}.{name}"
        return Captured(method, self.device, name=name, fuse=True, compile=compile)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the model makes its own


class CapturedAlgorithm(OwnsBuffer):
    """Its private names are long, so that those of a user's subclass do not collide with them."""

    actor: Any
    compile: bool | None = None

    def __init__(self, *args: Any, compile: bool | None = None, **kwargs: Any) -> None:
        """`compile` has Inductor fuse the update. None does so for a long training on a GPU."""
        should_compile(compile, resolve_device("cpu"), 0)  # refuses a bad value at once
        self.compile = compile
        super().__init__(*args, **kwargs)

    @abstractmethod
    def _stepped_optimizers(self) -> list[Optimizer]: ...

    @abstractmethod
    def _update_variant(self, gradient_step: int) -> bool:
        """Whether this step does the part of `_captured_update` that only some steps do."""

    @abstractmethod
    def _captured_update(self, samples: Any, weights: Tensor | None, variant: bool) -> Update:
        """One gradient step."""

    def _make_policy_capturable(self) -> None:
        """Converts, in place, those parts of the policy that no graph could hold."""
        if self.use_sde:
            draw_noise_in_place(self.actor)

    @property
    def _captured_graphs(self) -> _Graphs:
        graphs = vars(self).get(_GRAPHS)
        if graphs is None or graphs.model() is not self:
            self._make_policy_capturable()
            graphs = _Graphs(self, self._captured_learn, self._draw_and_learn)
            vars(self)[_GRAPHS] = graphs
        return graphs

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), _GRAPHS]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        total_steps, callback = super()._setup_learn(*args, **kwargs)
        self._make_policy_capturable()  # it may have been replaced
        steps = max(total_steps - max(self.num_timesteps, self.learning_starts), 0)
        period: Any = self.train_freq
        if self.gradient_steps >= 0:  # else there is an update for each step
            length = 1 if period.unit is TrainFrequencyUnit.STEP else _USUAL_EPISODE
            steps *= self.gradient_steps / (period.frequency * length * self.n_envs)
        self._captured_graphs.updates_asked_for += steps
        return total_steps, callback

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        rollout = super().collect_rollouts(*args, **kwargs)
        goes_on = rollout.continue_training and self.num_timesteps < self._total_timesteps
        self._captured_graphs.acts_next = goes_on
        return rollout

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        graphs = self._captured_graphs
        buffer = self.replay_buffer
        if not _samples_as_ours(buffer) or not is_standard(self._vec_normalize_env):
            self._warn_of_sb3_speed(
                self._why_not_replaced() or f"its buffer is a {type(buffer).__name__}"
            )
            return super().train(gradient_steps, batch_size)
        if self.use_sde and (noise := draw_noise_in_place(self.actor)):
            noise.choose_memory(self.actor.log_std, 1)  # as each update will
        assert isinstance(buffer, ArenaReplayBuffer)
        graphs.choose_updates(self.compile)
        graphs.training_thread = threading.get_ident()
        self._log_queued_losses()
        self._update_learning_rate(self._stepped_optimizers())
        arena = buffer.arena
        env = self._vec_normalize_env
        normalization = None if env is None else Normalization.of(env)
        for gradient_step in range(gradient_steps):
            self._n_updates += 1
            variant = self._update_variant(gradient_step)
            if arena.capturable and arena.device == graphs.device:
                names = graphs.draw_and_learn(graphs.losses, batch_size, normalization, variant)
            else:
                drawn, keys = buffer.draw(batch_size, normalization)
                names, errors = graphs.learn(graphs.losses, drawn, variant, normalization)
                buffer.update_priorities(keys, errors)
            graphs.unlogged.add(names)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if not graphs.acts_next:
            self._log_queued_losses()
        graphs.acts_next = False

    def _draw_and_learn(
        self, losses: Sums, batch_size: int, normalization: Normalization | None, variant: bool
    ) -> Names:
        buffer = self.replay_buffer
        assert isinstance(buffer, ArenaReplayBuffer)
        drawn, keys = buffer.draw(batch_size, normalization)
        names, errors = self._captured_learn(losses, drawn, variant, normalization)
        buffer.update_priorities(keys, errors)
        return names

    def _captured_learn(
        self, losses: Sums, drawn: Weighted, variant: bool, normalization: Normalization | None
    ) -> tuple[Names, Any]:
        samples = with_normalized_obs(drawn.samples, normalization or Normalization())
        # Switching modes takes longer than a replay. So it is done in here, and undone again.
        self.policy.set_training_mode(True)
        if self.use_sde:
            self.actor.reset_noise()
        logged, errors = self._captured_update(samples, drawn.weights, variant)
        self.policy.set_training_mode(False)
        return losses.add(logged), errors

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        actions = super()._sample_action(*args, **kwargs)
        self._log_queued_losses()
        return actions

    def _log_queued_losses(self) -> None:
        graphs = self._captured_graphs
        if graphs.unlogged and graphs.training_thread == threading.get_ident():
            for name, mean in graphs.losses.take_means(graphs.unlogged).items():
                self.logger.record(f"train/{name}", np.float64(mean))
            graphs.unlogged.clear()

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, Any]:
        policy = self.policy
        space = self.action_space
        batched = _is_batched(observation, self.observation_space)
        if batched is None or not _predicts_as_sb3(policy):
            return policy.predict(observation, state, episode_start, deterministic)
        if policy.training:
            policy.set_training_mode(False)
        actions = self._captured_graphs.acting(observation, deterministic, self._log_queued_losses)
        if actions is None:
            self._log_queued_losses()
            return policy.predict(observation, state, episode_start, deterministic)
        actions = actions.reshape(-1, *space.shape or ())
        if isinstance(space, spaces.Box):
            if np.isnan(actions).any():  # a replay does not check a distribution's arguments
                return policy.predict(observation, state, episode_start, deterministic)
            squashed = policy.squash_output
            actions = (
                policy.unscale_action(actions) if squashed else actions.clip(space.low, space.high)
            )
        return actions if batched else actions.squeeze(0), state

    def _warn_of_sb3_speed(self, reason: str) -> None:
        if not self._captured_graphs.warned:
            self._captured_graphs.warned = True
            message = f"This {type(self).__name__} trains at about SB3's own speed: {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def _samples_as_ours(buffer: Any) -> bool:
    return getattr(buffer.sample, "__func__", None) is ArenaReplayBuffer.sample


def _predicts_as_sb3(policy: BasePolicy) -> bool:
    return (
        getattr(policy.predict, "__func__", None) is BasePolicy.predict
        and getattr(policy.obs_to_tensor, "__func__", None) is BasePolicy.obs_to_tensor
    )


def _is_batched(observation: Any, space: spaces.Space) -> bool | None:
    """None unless it is arrays of just the space's shape. SB3 converts or refuses the rest."""
    if isinstance(space, spaces.Dict):
        if type(observation) not in _DICTS or observation.keys() != space.spaces.keys():
            return None
        answers = {_is_batched(part, space[key]) for key, part in observation.items()}
        return answers.pop() if len(answers) == 1 else None
    if type(observation) is not np.ndarray:
        return None
    if observation.shape == space.shape:
        return False
    return True if observation.shape[1:] == space.shape else None
