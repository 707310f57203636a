"""Drives a buffer and the reference with the same seeded random calls.

Every frame is fresh random data and every step has an `id`, so a value from the wrong environment,
episode, step or lap cannot pass for the right one.
"""

import numpy as np
import torch
from torch.utils import _pytree as pytree

from rlbuffers import Field
from tests.replay.conftest import build
from tests.replay.support.reference import Reference, same, zeros_like

ID = Field((), "int64")
LAYOUTS = {
    "vector": {"obs": Field((5,), "float32", store="float16"), "action": Field((2,), "float32")},
    "stacked": {"obs": Field((4, 3, 5), "uint8", stack=4), "action": Field((), "int64")},
    "wide": {"obs": Field((2, 1031), "int32", stack=2), "action": Field((), "int8")},
    "nested": {
        "obs": {
            "pixels": Field((3, 2, 6), "uint8", stack=3, stack_axis=-1),
            "speed": Field((4,), "float32", store="bfloat16", stack=2),
            "pair": (Field((), "int64", store="uint8"), Field((3,), "bool")),
        },
        "action": {"turn": Field((), "float64", store="float32"), "go": Field((2,), "int16")},
        "reward": Field((3,), "float32"),
        "state": {"h": Field((3,), "bfloat16"), "c": Field((2,), "bfloat16", store="int8")},
    },
}
DISCOUNTED = {
    "one for all": {
        **LAYOUTS["vector"],
        "reward": Field((3,), "float32"),
        "discount": Field((), "float32"),
    },
    "one for each": {
        **LAYOUTS["stacked"],
        "reward": Field((3,), "float32"),
        "discount": Field((3,), "float32"),
    },
}
GOALS = {
    "obs": {
        "image": Field((3, 4), "uint8", stack=3),
        "achieved_goal": Field((4,), "float32", store="float16"),
        "desired_goal": Field((4,), "float32"),
    },
    "action": Field((), "int64"),
}

# Frames of two segments, of half a tile, and in runs; words of 1, 2 and 4 bytes; a plain leaf.
COMPRESSED = {
    "grey": {
        "obs": Field((3, 65, 68), "uint8", stack=3, compress=True),
        "action": Field((), "int8"),
    },
    "mixed": {
        "obs": {
            "colour": Field((5, 7, 6), "uint8", stack=2, stack_axis=-1, compress=True),
            "depth": Field((9,), "float32", store="float16", compress=True),
            "speed": Field((3,), "float64"),
        },
        "action": Field((2,), "float32"),
        "state": Field((3,), "int16"),
    },
}


def stacked(nests):
    return pytree.tree_map(lambda *leaves: np.stack(leaves), *nests)


def row(batch, *where):
    return pytree.tree_map(lambda leaf: leaf[where], batch)


def on_host(batch):
    return pytree.tree_map(lambda tensor: tensor.cpu().double().numpy(), dict(batch))


def assert_matches(got, expected):
    for name, value in expected.items():
        if name in ("reward", "discount"):
            np.testing.assert_allclose(got[name], value, rtol=1e-6, atol=1e-6, err_msg=name)
        else:
            assert same(got[name], value), f"{name}: {got[name]} is not {value}"


class World:
    def __init__(self, storage, fields, seed, ring=None, **options):
        self.random = random = np.random.default_rng(seed)
        self.fields = {"reward": Field((), "float32"), **fields, "id": ID}
        self.num_envs = int(random.integers(1, 4))
        stack = max(field.stack for field in pytree.tree_leaves(fields["obs"]))
        self.ring = ring or stack + int(random.choice([1, 2, 5, 11, 23]))
        self.autoreset = [None, "next_step", "same_step"][seed % 3]
        capacity = self.ring * self.num_envs + int(random.integers(self.num_envs))
        returns = {"n_step": options.pop("n_step", int(random.integers(1, 5))), "gamma": 0.75}
        self.buffer = build(
            storage, capacity, self.fields, num_envs=self.num_envs, autoreset=self.autoreset,
            seed=seed, **returns, **options,
        )  # fmt: skip
        self.reference = Reference(capacity, self.num_envs, stack, **returns)
        self.obs = [self.fresh("obs") for _ in range(self.num_envs)]
        self.filler = [False] * self.num_envs
        self.end_rate = random.choice([0.05, 0.2, 0.5])
        self.ids, self.gives_priorities = 0, False

    def fresh(self, name):
        return pytree.tree_map(self.draw, self.fields[name])

    def draw(self, field):
        """Whole numbers that every type holds exactly."""
        limit = 2 if field.store == torch.bool else 120
        return np.asarray(self.random.integers(limit, size=field.shape))

    def slid(self, obs):
        def slide(field, old, new):
            if field.stack == 1:
                return new
            frames = [np.split(stack, field.stack, field.stack_axis) for stack in (old, new)]
            return np.concatenate(frames[0][1:] + frames[1][:1], field.stack_axis)

        return pytree.tree_map(slide, self.fields["obs"], obs, self.fresh("obs"))

    def step(self):
        """One `add` of some environments, now and then after a reset, told or untold."""
        random = self.random
        env = int(random.integers(self.num_envs))
        if random.random() < 0.05:
            self.buffer.end_episodes([env])
            self.reference.end_episode(env)
            self.obs[env], self.filler[env] = self.fresh("obs"), False
        elif random.random() < 0.05 and not self.filler[env]:
            self.obs[env] = self.fresh("obs")
        some = random.permutation(self.num_envs)[: random.integers(1, self.num_envs + 1)]
        envs = some if random.random() < 0.5 else None
        steps = [self._step_of(env) for env in (range(self.num_envs) if envs is None else envs)]
        finals = np.empty(len(steps), object)
        for i, step in enumerate(steps):
            finals[i] = step.pop("final_obs")
        self.buffer.add(**stacked(steps), info={"final_obs": finals}, env_ids=envs)

    def _step_of(self, env):
        random, obs = self.random, self.obs[env]
        names = [name for name in self.fields if name not in ("obs", "reward", "discount")]
        self.ids += 1
        fields = {**{name: self.fresh(name) for name in names}, "id": np.asarray(self.ids)}
        reward = self.fresh("reward") - 60.0
        optional = {"priority": 1 + 9 * random.random()} if self.gives_priorities else {}
        if "discount" in self.fields:
            optional["discount"] = self.fresh("discount") % 5 / 4
        terminated, truncated = map(bool, random.random(2) < self.end_rate / 2)
        next_obs = shown = self.slid(obs)
        if self.filler[env]:
            self.filler[env] = terminated = truncated = False
            self.obs[env] = shown = self.fresh("obs")
        else:
            stand_in = terminated and self.reference.stack > 1 and random.random() < 0.3
            if stand_in:
                next_obs = shown = self.fresh("obs")
            step = (obs, fields, reward, next_obs, terminated, truncated, stand_in)
            self.reference.add(env, *step, **optional)
            self.obs[env] = next_obs
            if (terminated or truncated) and self.autoreset == "next_step":
                self.filler[env] = True
            elif terminated or truncated:
                self.obs[env] = self.fresh("obs")
                shown = self.obs[env] if self.autoreset == "same_step" else shown
        flags = {"terminated": terminated, "truncated": truncated}
        return {
            "obs": obs,
            **fields,
            "reward": reward,
            "next_obs": shown,
            **flags,
            **optional,
            "final_obs": next_obs,
        }

    def run(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def clear(self):
        self.buffer.clear()
        self.reference.clear()
        return self

    def check_windows(self, drawn, length, **options):
        """Returns the reference's step that starts each sequence."""
        batch, live = on_host(drawn), self.live_by_id()
        del batch["weight"]
        starts = [live[i] for i in drawn.id[:, int(options.get("layout") == "arrival")].tolist()]
        for i, start in enumerate(starts):
            slots = self.reference.window(start, length, **options)
            assert slots[0].keys() == batch.keys() - {"key"}
            padding = [zeros_like(slots[0])] * (length - len(slots))
            assert_matches(row(batch, i), stacked(slots + padding))
        real = drawn.id > 0
        assert (drawn.key[~real] == -1).all()
        assert torch.equal(self.buffer.get(drawn.key[real]).id, drawn.id[real])
        return starts

    def live_by_id(self):
        return {int(step.fields["id"]): step for step in self.reference.live()}

    def contents(self):
        return self.buffer.get(self.buffer.keys())

    def check_contents(self):
        live, reference = self.reference.live(), self.reference
        assert len(self.buffer) == len(live)
        stats = self.buffer.stats()
        assert stats["breaks"] == reference.breaks
        assert stats["evicted"] == sum(map(len, reference.steps)) - len(live)
        assert stats["full"] == reference.is_full()
        batch = on_host(self.buffer.get(self.buffer.keys()))
        for i, step in enumerate(live):
            assert_matches(row(batch, i), reference.transition(step))

    def check_sample(self, size):
        """Returns the batch and the reference's step for each of its rows."""
        batch, live = self.buffer.sample(size), self.live_by_id()
        steps, values = [live[i] for i in batch.id.tolist()], on_host(batch)
        for i, step in enumerate(steps):
            assert_matches(row(values, i), self.reference.transition(step))
        return batch, steps


class Screen(World):
    """Its frames are a background with a few dots, and now and then a cut, a flash or noise.

    They repeat, which the reference does not expect. Compare it with another `Screen`.
    """

    def __init__(self, *arguments, **options):
        self.backgrounds = {}
        super().__init__(*arguments, **options)

    def draw(self, field):
        noise, chance = super().draw(field), self.random.random()
        kind = (field.shape, field.store)
        if chance < 0.01 or kind not in self.backgrounds:
            self.backgrounds[kind] = noise
        if chance > 0.9:
            return noise if chance > 0.95 else np.zeros_like(noise)
        dots = self.random.random(noise.shape) < self.random.choice([0, 0.002, 0.1])
        return np.where(dots, noise, self.backgrounds[kind])
