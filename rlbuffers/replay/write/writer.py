"""`Writer`: the parts of `add` that a buffer and a recorder share."""

import warnings
from typing import Any

import numpy as np

from rlbuffers.checks import stacklevel_of_user
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.write.by_agent import ByAgent
from rlbuffers.replay.write.judge_cpu import AUTORESETS
from rlbuffers.replay.write.kernels_cpu import Written
from rlbuffers.replay.write.staging import Staging
from rlbuffers.replay.write.step import (
    Arguments,
    Step,
    env_numbers,
    no_final,
    refuse_finals,
    resets_within,
)

_FEW_STEPS = 16  # too few to warn of
_NEARLY_ALL = 0.9


class Writer:
    """A subclass's `add` stages a step, has a kernel write it to `rings`, and reviews that."""

    autoreset_is_a_guess = False  # `for_env` met a vector environment that declares no mode

    def __init__(self, settings: Settings, rings: np.ndarray) -> None:
        self.settings = settings
        self._rings = rings
        self._arguments = Arguments(settings.schema)
        self._staging = Staging(self._arguments, settings.envs, settings.num_envs is not None)
        self._by_agent = ByAgent(settings.agents, settings.schema) if settings.agents else None
        self._all_envs = np.arange(settings.envs, dtype=np.int64)
        self._autoreset = AUTORESETS[settings.autoreset]
        self._drops_bad_steps = settings.on_bad_step == "drop"
        self._writes_around_faults = self._drops_bad_steps
        self._warned_of: set[str] = set()

    def _with_arrays(self, step: Step) -> Step:
        """Returns the step with arrays in the place of any dicts by agent."""
        may_contradict = step.final_obs is not None or self.autoreset_is_a_guess
        if may_contradict and self.settings.autoreset == "next_step":
            refuse_finals(step, self.autoreset_is_a_guess)
        return step if self._by_agent is None else self._by_agent.stacked(step)

    def _stage(self, step: Step) -> np.ndarray:
        """Puts the step in `_staging`, and returns its environments."""
        staging = self._staging
        envs = self._all_envs if step.env_ids is None else self.checked_envs(step.env_ids)
        staging.fill(envs, step)
        if resets_within(step, self.settings.autoreset):
            missing = staging.take_final_observations(envs, step)
            if missing and self.settings.missing_final == "raise":
                self._refuse(no_final(envs[missing[0]]))
                staging.leave_out(missing)
        return envs

    def _review(self, envs: np.ndarray, written: Written) -> None:
        """Raises or warns of what a kernel has found in the staged step."""
        faulty, is_suspect = written
        error = self._staging.error(faulty, envs, self.settings.autoreset) if faulty >= 0 else None
        self._staging.release()
        if error and not self._drops_bad_steps:
            self._refuse(error)
        elif error:
            self.warn_of_drops(self._rings, f" The latest: {error}")
        if self._by_agent is not None:
            self._by_agent.note_added()
        if is_suspect:
            if "breaks" not in self._warned_of:
                self.warn_of_breaks(self._rings["breaks"].sum(), self._rings["added"].sum())
            self.warn_of_fillers(self._rings)

    def _refuse(self, error: ValueError) -> None:
        raise error

    def checked_envs(self, env_ids: Any) -> np.ndarray:
        if env_ids is None:
            return self._all_envs
        count = len(self._all_envs)
        if type(env_ids) is range and env_ids == range(count)[env_ids.start : env_ids.stop]:
            return self._all_envs[env_ids.start : env_ids.stop]
        return env_numbers(env_ids, count)

    def warn_of_drops(self, rings: np.ndarray, cause: str) -> None:
        """Warns if most steps are dropped, which no exploding robot explains."""
        drops, added = rings["dropped"].sum(), rings["added"].sum()
        if self._drops_bad_steps and drops > max(added, _FEW_STEPS):
            message = f"{drops:,} steps were dropped for bad values, and {added:,} kept.{cause}"
            self._warn_once("drops", message)

    def warn_of_fillers(self, rings: np.ndarray) -> None:
        """Warns if nearly every episode begins with what looks like a filler."""
        if self.settings.autoreset is not None or "fillers" in self._warned_of:
            return
        like = rings["filler_like"].sum()
        if like >= _FEW_STEPS and like >= _NEARLY_ALL * (restarts := rings["restarts"].sum()):
            self._warn_once(
                "fillers",
                f"After {like:,} of {restarts:,} episodes, the next step started at the final "
                f"observation and had no reward. If the environments reset in that step, as "
                f"Gymnasium's vector environments do by default, false transitions are being "
                f'stored. Make the buffer with autoreset="next_step", or with for_env.',
            )

    def warn_of_breaks(self, breaks: int, added: int) -> None:
        """Warns if most steps break their episode."""
        if breaks >= _FEW_STEPS and 2 * breaks > added:
            self._warn_once(
                "breaks",
                f"In {breaks} of {added} steps, obs was not the previous next_obs. Each such break "
                f"ends an episode as truncated, which cuts n-step returns short and takes extra "
                f"rows. Is obs = next_obs missing, do environments share a ring, or is the data "
                f"shuffled?",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel_of_user())
