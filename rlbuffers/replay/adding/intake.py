"""`Intake`: stages the arguments of `add` on the host, has them written, and raises or warns."""

import warnings
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from rlbuffers.ops import faults
from rlbuffers.replay.adding.staging import Staging
from rlbuffers.replay.adding.step import dropped, env_numbers, has_finals, no_final
from rlbuffers.replay.adding.steps_cpu import AUTORESETS, Written
from rlbuffers.replay.settings import Settings

_FEW_STEPS = 16  # too few to warn of
_NEARLY_ALL = 0.9


class Intake(ABC):
    """With `defers`, it stands in for the GPU's writer: a bad step is dropped, and raises later."""

    def __init__(self, settings: Settings, rings: np.ndarray, defers: bool = False) -> None:
        self._final_required = settings.missing_final == "raise"
        self._drops, self._defers = settings.on_bad_step == "drop", defers
        self._rings, self._autoreset = rings, settings.autoreset
        self._staging = Staging(settings.schema, settings.envs, settings.num_envs is not None)
        self._all_envs = np.arange(settings.envs, dtype=np.int64)
        self._warned = self._warned_of_drops = self._warned_of_fillers = False

    @abstractmethod
    def _write(self, staging: Staging, envs: np.ndarray, autoreset: int, drop_bad: bool) -> Written:
        """Checks and writes the staged steps. `autoreset` is one of `AUTORESETS`."""

    def add(
        self, step: tuple[Any, ...], info: Any, env_ids: Any, final_obs: Any, mask: Any
    ) -> None:
        """`step` is as `flat_values` takes it."""
        envs, staging = self.checked_envs(env_ids), self._staging
        mode = self._autoreset
        staging.fill(envs, step)
        if mask is not None:
            staging.take_mask(mask, envs)
        if mode == "same_step" or final_obs is not None or (mode is None and has_finals(info)):
            missing = staging.take_final_observations(envs, final_obs, info)
            if missing and self._final_required:
                self._refuse(no_final(envs[missing[0]]))
                staging.leave_out(missing)
        drop_bad = self._drops or self._defers
        fault, at, part, breaks, filler_like = self._write(
            staging, envs, AUTORESETS[mode], drop_bad
        )
        error = staging.error(fault, at, part, envs, self._autoreset) if fault else None
        staging.release()
        if error and not self._drops:
            self._refuse(error)
        elif error:
            self.warn_of_drops(self._rings, f" The latest: {error}")
        if breaks and not self._warned:
            self.warn_of_breaks(*(self._rings[name].sum() for name in ("breaks", "added")))
        if filler_like and not self._warned_of_fillers:
            self.warn_of_fillers(self._rings)

    def _refuse(self, error: ValueError) -> None:
        if not self._defers:
            raise error
        faults.defer(dropped(error))

    def checked_envs(self, env_ids: Any) -> np.ndarray:
        if env_ids is None:
            return self._all_envs
        count = len(self._all_envs)
        if type(env_ids) is range and env_ids == range(count)[env_ids.start : env_ids.stop]:
            return self._all_envs[env_ids.start : env_ids.stop]
        return env_numbers(env_ids, count)

    def warn_of_drops(self, rings: np.ndarray, cause: str) -> None:
        """Once, and only if most steps are dropped, which no exploding robot explains."""
        drops, added = rings["dropped"].sum(), rings["added"].sum()
        if self._drops and not self._warned_of_drops and drops > max(added, _FEW_STEPS):
            self._warned_of_drops = True
            message = f"{drops:,} steps were dropped for bad values, and {added:,} kept.{cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=6)

    def warn_of_fillers(self, rings: np.ndarray) -> None:
        """Once, and only if nearly every episode begins with what looks like a filler."""
        restarts, like = rings["restarts"].sum(), rings["filler_like"].sum()
        if not self._warned_of_fillers and like >= max(_FEW_STEPS, _NEARLY_ALL * restarts):
            self._warned_of_fillers = True
            warnings.warn(
                f"After {like:,} of {restarts:,} episodes, the next step started at the final "
                f"observation and had no reward. If the environments reset in that step, as "
                f"Gymnasium's vector environments do by default, false transitions are being "
                f'stored. Make the buffer with autoreset="next_step", or with for_env.',
                RuntimeWarning,
                stacklevel=6,
            )

    def warn_of_breaks(self, breaks: int, added: int) -> None:
        """Once, and only if most steps break their episode."""
        if not self._warned and breaks >= _FEW_STEPS and 2 * breaks > added:
            self._warned = True
            warnings.warn(
                f"In {breaks} of {added} steps, obs was not the previous next_obs. Each such break "
                f"ends an episode as truncated, which cuts n-step returns short and takes extra "
                f"rows. Is obs = next_obs missing, do environments share a ring, or is the data "
                f"shuffled?",
                RuntimeWarning,
                stacklevel=6,
            )
