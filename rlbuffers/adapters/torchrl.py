"""`ArenaReplayBuffer`, between TorchRL's collectors and its loss modules."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from rlbuffers.adapters._extras import needs_extra
from rlbuffers.checks import whole_number
from rlbuffers.envs.spaces import with_options
from rlbuffers.memory.field import Field
from rlbuffers.memory.values import as_array
from rlbuffers.replay.buffer import ReplayBuffer, add_rollout
from rlbuffers.replay.samplers import keeps_priorities
from rlbuffers.replay.snapshot import Reader

with needs_extra("torchrl"):
    from tensordict import TensorDict, TensorDictBase

Key = tuple[str, ...]

_FLAGS = (("done",), ("terminated",), ("truncated",))
_OPTIONS = ("n_step", "gamma", "sampler", "device", "storage", "directory", "seed")


class ArenaReplayBuffer:
    """Takes steps with the batch size [T] or [environments, T], and lays itself out on the first.

    Keys that are both at the root and under "next" are the observation, and are stored once.
    `frame_stack`, `stack_axis`, `store` and `compress` name them as in `ReplayBuffer.for_env`, with
    dots for nested keys. Other options are `n_step`, `gamma`, `sampler`, `device`, `storage`,
    `directory` and `seed`. `arena` is the `ReplayBuffer` inside; None before the first step.
    """

    _compress: bool | Mapping[str, bool] = False  # for pickles without it

    def __init__(
        self,
        capacity: int,
        *,
        batch_size: int | None = None,
        frame_stack: int | Mapping[str, int] = 1,
        stack_axis: int | Mapping[str, int] = 0,
        store: Mapping[str, Any] | None = None,
        compress: bool | Mapping[str, bool] = False,
        priority_key: str = "td_error",
        **options: Any,
    ) -> None:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise ValueError(f"ArenaReplayBuffer cannot honour {', '.join(unknown)}.")
        self.arena: ReplayBuffer | None = None
        self.batch_size, self.priority_key = batch_size, priority_key
        self._capacity, self._options = whole_number(capacity, "capacity", 2), options
        self._layout, self._compress = (store, frame_stack, stack_axis), compress
        self._keys: dict[str, dict[str, Key]] = {}

    def __len__(self) -> int:
        return 0 if self.arena is None else len(self.arena)

    @property
    def write_count(self) -> int:
        """The steps added so far, which TorchRL's trainers read."""
        return 0 if self.arena is None else self.arena.stats()["added"]

    def add(self, step: TensorDictBase) -> None:
        """One step, with the batch size [] or [environments]."""
        self.extend(step.unsqueeze(-1))

    def extend(self, steps: TensorDictBase) -> None:
        """Time is the last batch axis. If a step is refused, those before it stay added."""
        if not isinstance(steps, TensorDictBase) or not steps.batch_dims:
            raise ValueError("extend takes a TensorDict whose last batch axis is time.")
        if "steps_to_next_obs" in steps.keys():  # noqa: SIM118
            raise ValueError("MultiStep cannot be honoured. Drop it, and give the buffer n_step.")
        if (real := steps.get(("collector", "mask"), None)) is not None:
            steps = steps[real]  # split trajectories are padded, and their number varies
        steps = steps.reshape(-1, steps.batch_size[-1])
        tensors = {(key,) if isinstance(key, str) else key: v for key, v in steps.items(True, True)}
        for key in (("action",), ("next", "reward"), ("next", "done")):
            if key not in tensors:
                raise ValueError(f"The steps lack the key {key}. They have {list(tensors)}.")
        arena = self.arena if self.arena is not None else self._lay_out(tensors)
        expected = {key for group in self._keys.values() for key in group.values()}
        expected |= {("next", *key) for key in self._keys["obs"].values()}
        if changed := expected ^ _data_keys(tensors):
            raise ValueError(f"The keys {sorted(changed)} differ from those of the first steps.")

        arrays = {key: as_array(value, ".".join(key)) for key, value in tensors.items()}
        done = _flat(arrays["next", "done"])
        terminated = _flat(arrays.get(("next", "terminated"), arrays["next", "done"]))
        groups = {
            g: {name: arrays[key] for name, key in keys.items()} for g, keys in self._keys.items()
        }
        obs, action = groups.pop("obs"), groups.pop("action")["action"]
        next_obs = {name: arrays["next", *key] for name, key in self._keys["obs"].items()}
        reward = arrays["next", "reward"]
        add_rollout(arena, obs, action, reward, next_obs, terminated, done, **groups)

    def sample(self, batch_size: int | None = None) -> TensorDict:
        """Views of one batch, with `index`, `priority_weight` and `steps_to_next_obs`."""
        size = self.batch_size if batch_size is None else batch_size
        if self.arena is None or size is None:
            raise ValueError("sample needs a batch_size, and steps to have been added.")
        batch = self.arena.sample(size)
        data: dict[Key, Tensor] = {("action",): batch.action, ("next", "reward"): batch.reward}
        for name, key in self._keys["obs"].items():
            data[key], data["next", *key] = batch.obs[name], batch.next_obs[name]
        data |= {key: batch.others[name] for name, key in self._keys.get("others", {}).items()}
        terminated, truncated = batch.terminated.unsqueeze(1), batch.truncated.unsqueeze(1)
        flags = zip(_FLAGS, (terminated | truncated, terminated, truncated), strict=True)
        data |= {("next", *key): flag for key, flag in flags}
        data["index",] = batch.key
        # Some losses drop the root's key, but keep all that is under "next".
        data["steps_to_next_obs",] = data["next", "steps_to_next_obs"] = batch.steps.unsqueeze(1)
        if self.arena.sampler is not None:
            data["priority_weight",] = batch.weight
        return TensorDict(data, batch_size=[size], device=self.arena.device)

    def update_priority(self, index: Tensor, priority: Tensor) -> None:
        if self.arena is None:
            raise ValueError("There are no priorities before the first step.")
        self.arena.update_priorities(index, priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """From the `priority_key` that a loss wrote. Of several values, the largest counts."""
        if not keeps_priorities(self._options.get("sampler")):
            return  # TorchRL's trainers call this whatever the sampler is
        error = data[self.priority_key].reshape(len(data), -1).abs().amax(1)
        self.update_priority(data["index"], error)

    def state_dict(self) -> dict[str, Any]:
        """A tensor and a string, which every checkpoint format of TorchRL can hold."""
        contents = {} if self.arena is None else self.arena.state_dict()
        return {"keys": json.dumps(self._keys), **contents}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Keeps this buffer's `n_step` and `gamma`. A state that is refused changes nothing."""
        if not isinstance(state, Mapping) or not isinstance(state.get("keys"), str):
            raise ValueError('This is no state_dict of an ArenaReplayBuffer: it has no "keys".')
        keys = {
            group: {name: tuple(key) for name, key in named.items()}
            for group, named in json.loads(state["keys"]).items()
        }
        if not keys:  # saved before the first step
            self.arena, self._keys = None, {}
            return
        if (arena := self.arena) is None:
            saved = Reader.of_state_dict(state).header.settings
            arena = self._new_arena(keys, saved.schema.fields, saved.envs)
        n_step, gamma = arena.n_step, arena.gamma
        arena.load_state_dict(state)
        arena.n_step, arena.gamma = n_step, gamma
        self.arena, self._keys = arena, keys

    def _lay_out(self, tensors: Mapping[Key, Tensor]) -> ReplayBuffer:
        keys = sorted(_data_keys(tensors) - {("action",)})
        obs = [key for key in keys if ("next", *key) in keys]
        others = [
            key for key in keys if key not in obs and not (key[0] == "next" and key[1:] in obs)
        ]
        if not obs:
            raise ValueError('The steps have no observation: no key is also under "next".')
        groups: dict[str, list[Key]] = {"obs": obs, "action": [("action",)], "others": others}
        named = {g: {".".join(key): key for key in keys} for g, keys in groups.items() if keys}
        fields: dict[str, Any] = {
            group: {
                name: Field(tensors[key].shape[2:], tensors[key].dtype)
                for name, key in keys.items()
            }
            for group, keys in named.items()
        }
        fields["action"] = fields["action"]["action"]
        fields["reward"] = Field(tensors["next", "reward"].shape[2:], "float32")
        self.arena = self._new_arena(named, fields, envs=len(tensors["action",]))
        self._keys = named
        return self.arena

    def _new_arena(
        self, keys: Mapping[str, Mapping[str, Key]], fields: Mapping[str, Any], envs: int
    ) -> ReplayBuffer:
        late = [key for key in keys.get("others", {}).values() if key[0] == "next"]
        if late and self._options.get("n_step", 1) != 1:
            raise ValueError(f"n_step cannot be honoured for {late}, which only 'next' has.")
        fields = with_options(fields, *self._layout, compress=self._compress)
        return ReplayBuffer(self._capacity, fields, num_envs=envs, **self._options)


def _data_keys(tensors: Mapping[Key, Tensor]) -> set[Key]:
    """Without those that the buffer holds in its own way."""
    flags = {*_FLAGS, *(("next", *key) for key in _FLAGS)}
    return set(tensors) - flags - {("reward",), ("next", "reward"), ("collector", "mask")}


def _flat(flags: np.ndarray) -> np.ndarray:
    if flags[0, 0].size != 1:
        raise ValueError(
            f"done has the shape {flags.shape[2:]} for one step, but must be one flag."
        )
    return flags.reshape(flags.shape[:2])
