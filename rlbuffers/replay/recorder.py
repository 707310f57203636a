"""`Recorder`: takes the calls of `add` in an actor's process, for a buffer in another."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

from rlbuffers.memory.nest import Nest
from rlbuffers.replay.layout.chunk import Chunk
from rlbuffers.replay.layout.index import MAX_ROWS
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.write.chunks import ChunkWriter
from rlbuffers.replay.write.step import Step


class Recorder:
    """Checks steps as a `ReplayBuffer` with these arguments does, and keeps them until `take`."""

    def __init__(
        self,
        fields: Mapping[str, Nest],
        *,
        num_envs: int | None = None,
        autoreset: str | None = None,
        missing_final: str = "raise",
        on_bad_step: str = "raise",
        agents: Sequence[str | int] | None = None,
    ) -> None:
        self._settings = settings = Settings(
            Schema(fields),
            MAX_ROWS,
            num_envs,
            autoreset=autoreset,
            missing_final=missing_final,
            on_bad_step=on_bad_step,
            agents=agents,
        )
        self._writer = ChunkWriter(settings)
        self._lock = threading.Lock()

    @classmethod
    def for_env(cls, env: Any, **options: Any) -> Self:
        """As `ReplayBuffer.for_env`. Give both the same options for their fields."""
        from rlbuffers.envs import spaces  # loads Gymnasium

        own = {k: options.pop(k) for k in list(options) if k in spaces.FIELD_OPTIONS}
        recorder = cls(**spaces.read_env(env, **own) | options)
        is_a_guess = "autoreset" not in options and spaces.guesses_autoreset(env)
        recorder._writer.autoreset_is_a_guess = is_a_guess
        return recorder

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        info: Any = None,
        env_ids: Any = None,
        final_obs: Any = None,
        mask: Any = None,
        discount: Any = None,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """As `ReplayBuffer.add`."""
        step = Step(
            obs,
            action,
            reward,
            next_obs,
            terminated,
            truncated,
            extras,
            discount,
            priority,
            info,
            env_ids,
            final_obs,
            mask,
        )
        with self._lock:
            self._writer.add(step)

    def end_episodes(self, env_ids: Any = None) -> None:
        """As `ReplayBuffer.end_episodes`."""
        with self._lock:
            self._writer.end_episodes(self._writer.checked_envs(env_ids))

    def take(self) -> Chunk:
        """The steps since the last chunk. Open episodes go on in the next."""
        with self._lock:
            return self._writer.take()

    def __len__(self) -> int:
        """The steps that the next chunk has so far."""
        return self._writer.steps

    @property
    def fields(self) -> dict[str, Nest]:
        return self._settings.schema.fields

    @property
    def num_envs(self) -> int | None:
        return self._settings.num_envs

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Recorder cannot be copied or pickled. Make it in the actor's process.")
