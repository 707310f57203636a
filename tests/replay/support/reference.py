"""A replay buffer of plain lists: slow, and plainly right. It knows nothing of bytes or kernels."""

import copy
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from torch.utils import _pytree as pytree


@dataclass
class Step:
    env: int
    position: int  # in the environment's list of steps
    episode: int
    first: bool
    oldest_row: int
    obs: object
    fields: dict  # the action and the extras
    reward: np.ndarray
    next_obs: object
    terminated: bool
    truncated: bool
    stand_in: bool
    priority: float
    discount: np.ndarray  # the environment's own
    cleared: bool = False

    @property
    def ended(self):
        return self.terminated or self.truncated


def same(first, second):
    return all(map(np.array_equal, pytree.tree_leaves(first), pytree.tree_leaves(second)))


def zeros_like(nest):
    return pytree.tree_map(np.zeros_like, nest)


class Reference:
    def __init__(self, capacity, num_envs, stack, n_step, gamma):
        self.ring, self.stack, self.n_step, self.gamma = capacity // num_envs, stack, n_step, gamma
        self.steps = [[] for _ in range(num_envs)]
        self.rows = [0] * num_envs
        self.unused = [0] * num_envs  # rows from before the last `clear`
        self.episodes = self.breaks = 0
        self.highest = 1.0

    def add(
        self, env, obs, fields, reward, next_obs, terminated, truncated, stand_in=False,
        discount=1.0, priority=None,
    ):  # fmt: skip
        steps = self.steps[env]
        if steps and not steps[-1].ended and not same(steps[-1].next_obs, obs):
            self.breaks += 1
            self.end_episode(env)
        first = not steps or steps[-1].ended
        if first:
            self.episodes += 1
            self.rows[env] += self.stack
        step = Step(
            env, len(steps), self.episodes if first else steps[-1].episode, first,
            self.rows[env] - self.stack, obs, fields, reward, obs if stand_in else next_obs,
            terminated, truncated and not terminated, stand_in, priority or self.highest, discount,
        )  # fmt: skip
        self.highest = max(self.highest, step.priority)
        steps.append(copy.deepcopy(step))
        self.rows[env] += 1

    def end_episode(self, env):
        if self.steps[env] and not self.steps[env][-1].ended:
            self.steps[env][-1].truncated = True

    def clear(self):
        self.highest = 1.0
        for env, steps in enumerate(self.steps):
            self.unused[env] = self.rows[env] - self.stack * bool(steps and not steps[-1].ended)
            for step in steps:
                step.cleared = True

    def is_full(self):
        return min(np.subtract(self.rows, self.unused)) >= self.ring

    def is_live(self, step):
        return not step.cleared and step.oldest_row >= self.rows[step.env] - self.ring

    def live(self):
        return [step for steps in self.steps for step in steps if self.is_live(step)]

    def episode(self, step):
        return [other for other in self.steps[step.env] if other.episode == step.episode]

    def held_episodes(self):
        return [list(steps) for _, steps in groupby(self.live(), lambda step: step.episode)]

    def transition(self, step):
        run = [other for other in self.episode(step) if other.position >= step.position]
        run = run[: self.n_step]
        last, reward, discount = run[-1], 0, 1
        for other in run:
            reward = reward + discount * other.reward
            discount = discount * self.gamma * other.discount
        return {
            "obs": step.obs,
            **step.fields,
            "steps": len(run),
            "reward": reward,
            "next_obs": last.next_obs,
            "terminated": last.terminated,
            "truncated": last.truncated,
            "discount": discount * (not last.terminated),
        }

    def sequence(self, start, length, across_episodes, final_step):
        """The slots of the sequence, without padding."""
        slots = []
        for step in self.steps[start.env][start.position :]:
            slot = {
                "obs": step.obs,
                **step.fields,
                "steps": 1,
                "reward": step.reward,
                "next_obs": step.next_obs,
                "terminated": step.terminated,
                "truncated": step.truncated,
                "discount": self.gamma * step.discount * (not step.terminated),
                "mask": True,
                "is_first": step.first,
                "is_last": step.ended and not final_step,
            }
            slots.append(slot)
            if step.ended and final_step:
                final = {"obs": step.next_obs, "next_obs": step.next_obs}
                slots.append({**zeros_like(slot), **final, "mask": True, "is_last": True})
            if (step.ended and not across_episodes) or len(slots) >= length:
                break
        return slots[:length]

    def arrivals(self, start, length, across_episodes):
        """The slots of layout="arrival", without padding."""

        def after(step):
            slot = self.sequence(step, 1, False, False)[0]
            return slot | {"obs": slot.pop("next_obs"), "is_first": False}

        def before(step):
            return zeros_like(after(step)) | {"obs": step.obs, "mask": True, "is_first": True}

        steps = self.steps[start.env]
        earlier = None if start.first else steps[start.position - 1]
        slots = [after(earlier) if earlier and self.is_live(earlier) else before(start)]
        for step in steps[start.position :]:
            slots += [before(step)] if step.first and step is not start else []
            slots.append(after(step))
            if (step.ended and not across_episodes) or len(slots) >= length:
                break
        return [{k: v for k, v in slot.items() if k != "next_obs"} for slot in slots[:length]]

    def window(self, start, length, across_episodes=False, final_step=False, layout=None):
        if layout == "arrival":
            return self.arrivals(start, length, across_episodes)
        return self.sequence(start, length, across_episodes, final_step)

    def goals(self, step, strategy):
        """The steps whose outcome hindsight may give to `step` as its goal."""
        usable = [o for o in self.episode(step) if self.is_live(o) and not o.stand_in]
        if step.stand_in:
            return []
        if strategy == "future":
            return [other for other in usable if other.position >= step.position]
        return usable[-1:] if strategy == "final" else usable

    def update_priorities(self, steps, errors, formula):
        largest = {}
        for step, error in zip(steps, errors, strict=True):
            if self.is_live(step):
                where = (step.env, step.position)
                largest[where] = max(largest.get(where, 0), abs(error))
        for (env, position), error in largest.items():
            self.steps[env][position].priority = formula(error)
            self.highest = max(self.highest, formula(error))
