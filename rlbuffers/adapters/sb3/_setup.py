"""`OwnsBuffer`: gives an SB3 model our buffer, and keeps what it saves loadable without it."""

import copy
import pickle
import warnings
from typing import Any, Self

from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlbuffers.adapters.sb3 import _her, _normalization, _stacks
from rlbuffers.adapters.sb3._buffer import ArenaReplayBuffer
from rlbuffers.adapters.sb3._her import ArenaHerReplayBuffer

_WITH_HINDSIGHT = (HerReplayBuffer, ArenaHerReplayBuffer)
_REPLACED = (
    None,
    buffers.ReplayBuffer,
    buffers.DictReplayBuffer,
    buffers.NStepReplayBuffer,
    ArenaReplayBuffer,
    *_WITH_HINDSIGHT,
)
_RETURNS = ("n_steps", "gamma")
# In a saved model: the buffer's options that SB3 does not know, as bytes that it need not open.
_SAVED_OPTIONS = "rlbuffers_options"


class OwnsBuffer(OffPolicyAlgorithm):
    @classmethod
    def load(
        cls,
        path: Any,
        env: Any = None,
        device: Any = "auto",
        custom_objects: dict[str, Any] | None = None,
        *options: Any,
        **changes: Any,
    ) -> Self:
        """A saved model has `n_steps` and `gamma` among its buffer's options too."""
        model = super().load(path, env, device, custom_objects, *options, **changes)
        given = (custom_objects or {}) | changes
        own = given.get("replay_buffer_kwargs", ())
        returns = {name: given[name] for name in _RETURNS if name in given and name not in own}
        if returns and isinstance(buffer := model.replay_buffer, ArenaReplayBuffer):
            model.replay_buffer_kwargs = model.replay_buffer_kwargs | returns
            buffer.set_returns(**returns)
        return model

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        buffer = self.replay_buffer
        has_own = self.replay_buffer_kwargs.get("seed") is not None
        if seed is not None and isinstance(buffer, ArenaReplayBuffer) and not has_own:
            buffer.reseed(seed)

    def _setup_model(self) -> None:
        if isinstance(space := self.action_space, spaces.Box) and space.dtype.kind != "f":
            raise ValueError(
                f"{type(self).__name__} gives continuous actions, but its Box is {space.dtype}. "
                f"Give the environment a Box of floats, and round its actions in a wrapper."
            )
        if saved := vars(self).pop(_SAVED_OPTIONS, None):
            self.replay_buffer_kwargs = pickle.loads(saved) | self.replay_buffer_kwargs
        if not self._replaces_buffer():
            if "sampler" in self.replay_buffer_kwargs:
                raise ValueError(f"A sampler cannot be honoured: {self._why_not_replaced()}.")
            return super()._setup_model()
        if self.replay_buffer is None:
            self.replay_buffer = self._make_arena_buffer()
        given = self.replay_buffer_class, self.n_steps
        self.replay_buffer_class, self.n_steps = ArenaReplayBuffer, 1  # SB3 would choose its own
        super()._setup_model()
        self.replay_buffer_class, self.n_steps = given

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        buffer = self.replay_buffer
        if type(buffer) is ArenaReplayBuffer and not buffer.is_open and self._replaces_buffer():
            self.replay_buffer = self._make_arena_buffer()  # now that its frame stack can be read
            self.replay_buffer.reseed(buffer.seed)
        elif isinstance(buffer, ArenaHerReplayBuffer) and buffer.env is None:
            buffer.env = self.env

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        super().load_replay_buffer(path, truncate_last_traj)
        buffer, wanted = self.replay_buffer, self.replay_buffer_kwargs.get("sampler")
        if isinstance(buffer, ArenaReplayBuffer) and self._replaces_buffer():
            buffer.set_returns(**self._n_step_settings())
        held = buffer.arena.sampler if isinstance(buffer, ArenaReplayBuffer) else None
        if type(held) is not type(wanted):
            message = f"The loaded buffer draws with its own sampler, {held}, and not {wanted}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if held is not None:  # so that whoever anneals beta reaches it
            self.replay_buffer_kwargs = self.replay_buffer_kwargs | {"sampler": held}

    def save(self, path: Any, exclude: Any = None, include: Any = None) -> None:
        plain = copy.copy(self)
        if self._replaces_buffer():
            ours, returns = dict(self.replay_buffer_kwargs), self._n_step_settings()
            known = ("handle_timeout_termination", *_her.OPTIONS)
            theirs = {name: ours.pop(name) for name in known if name in ours}
            plain.replay_buffer_class, plain.optimize_memory_usage = buffers.ReplayBuffer, False
            if self.replay_buffer_class in _WITH_HINDSIGHT:
                plain.replay_buffer_class = HerReplayBuffer
            elif isinstance(self.observation_space, spaces.Dict):
                plain.replay_buffer_class = buffers.DictReplayBuffer
            elif returns["n_steps"] > 1:
                plain.replay_buffer_class, theirs = buffers.NStepReplayBuffer, theirs | returns
            plain.replay_buffer_kwargs = theirs
            vars(plain)[_SAVED_OPTIONS] = pickle.dumps(ours)
        super(OwnsBuffer, plain).save(path, exclude, include)

    def _replaces_buffer(self) -> bool:
        return self._why_not_replaced() is None

    def _why_not_replaced(self) -> str | None:
        if self.replay_buffer_class not in _REPLACED:
            return f"its buffer is a {getattr(self.replay_buffer_class, '__name__', '')}"
        if self.replay_buffer_class is HerReplayBuffer:
            if not _her.has_like_goals(self.observation_space):
                return "it has no achieved_goal and desired_goal of one shape and type"
            if self.n_steps > 1:
                return "it has both n_steps and a HerReplayBuffer"
        if not _normalization.is_standard(self._vec_normalize_env):
            return f"{type(self._vec_normalize_env).__name__} normalises in its own way"
        return None

    def _n_step_settings(self) -> dict[str, Any]:
        own = {"n_steps": self.n_steps, "gamma": self.gamma}
        if self.replay_buffer_class is buffers.NStepReplayBuffer:
            own = {"n_steps": 3, "gamma": 0.99}  # that class's defaults
        return {name: self.replay_buffer_kwargs.get(name, value) for name, value in own.items()}

    def _make_arena_buffer(self) -> ArenaReplayBuffer:
        options = dict(self.replay_buffer_kwargs) | self._n_step_settings()
        sampler = options.pop("sampler", None)
        kind: Any = ArenaReplayBuffer
        read = {}
        if self.replay_buffer_class in _WITH_HINDSIGHT:
            kind, options["env"] = ArenaHerReplayBuffer, self.env
        elif "frame_stack" not in options:
            read = _stacks.stack_of(self.env)
        options = {"seed": self.seed} | read | options
        buffer = kind(
            self.buffer_size,
            self.observation_space,
            self.action_space,
            device=self.device,
            n_envs=self.n_envs,
            optimize_memory_usage=self.optimize_memory_usage,
            **options,
        )
        buffer.configure(sampler, drops_unslid_steps=bool(read))
        return buffer
