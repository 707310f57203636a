"""Feeds a buffer as a GPU simulator would: dense tensors, masks, and now and then a bad value."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

from rlbuffers import Field
from tests.replay.conftest import build

# Each leaf's field, and the type in which the simulator gives it.
TYPED = {
    "robot": {
        "obs": (Field((7,), "float32", store="float16", finite=True), torch.float32),
        "action": (Field((2,), "float32", finite=True), torch.float32),
        "reward": (Field((), "float32"), torch.float32),
    },
    "nested": {
        "obs": {
            "pixels": (Field((3, 2, 8), "uint8", stack=2, stack_axis=-1), torch.uint8),
            "history": (Field((3, 2), "float32", store="bfloat16", stack=3), torch.float64),
            "id": (Field((), "int64", store="int8", overflow="clamp"), torch.int32),
        },
        "action": (Field((), "int64", store="uint8"), torch.float32),
        "reward": (Field((3,), "float32", store="float16"), torch.bfloat16),
        "flag": (Field((1,), "bool"), torch.int64),
    },
}
_ODD = [float("nan"), float("inf"), -1e30, 70000.0, 300.0, 0.5, -1.0]


def _is_leaf(node):
    return isinstance(node, tuple)


class Simulator:
    """With the same seed, it makes the same calls, whatever the storage and the writer."""

    def __init__(self, storage, layout, seed, writer, autoreset, envs=5, ring=None, **options):
        self.random, self.layout, self.envs = np.random.default_rng(seed), layout, envs
        fields = pytree.tree_map(lambda leaf: leaf[0], layout, is_leaf=_is_leaf)
        stack = max(field.stack for field in pytree.tree_leaves(fields["obs"]))
        ring = ring or stack + [3, 1, 2, 9][seed % 4]
        options |= {"missing_final": "drop"} if autoreset == "same_step" else {}
        options |= {"num_envs": envs, "autoreset": autoreset, "on_bad_step": "drop"}
        self.buffer = build(storage, envs * ring, fields, writer=writer, **options)
        self.add, self.obs = self.buffer.add, self.fresh("obs")

    def chance(self, share):
        return torch.from_numpy(self.random.random(self.envs) < share)

    def fresh(self, name):
        def draw(leaf):
            field, dtype = leaf
            limit = 2 if field.store == torch.bool else 200
            values = self.random.random((self.envs, *field.shape)) * limit
            values = values if field.store.is_floating_point else values.astype(int).astype(float)
            if dtype.is_floating_point or field.store == torch.bool:
                for env in self.chance(0.03).nonzero()[:, 0].tolist():
                    odd = self.random.choice(_ODD) if dtype.is_floating_point else 2
                    values.reshape(self.envs, -1)[env, -1] = odd
            return torch.from_numpy(values).to(dtype)

        return pytree.tree_map(draw, self.layout[name], is_leaf=_is_leaf)

    def where(self, chosen, first, second):
        def pick(a, b):
            return torch.where(chosen.view(-1, *[1] * (a.dim() - 1)), a, b)

        return pytree.tree_map(pick, first, second)

    def slid(self, obs):
        def slide(leaf, old, new):
            stack, axis = leaf[0].stack, leaf[0].stack_axis + 1
            if stack == 1:
                return new
            return torch.cat([*old.chunk(stack, axis)[1:], new.chunk(stack, axis)[-1]], axis)

        return pytree.tree_map(slide, self.layout["obs"], obs, self.fresh("obs"), is_leaf=_is_leaf)

    def step(self):
        obs = self.where(self.chance(0.05), self.fresh("obs"), self.obs)  # a reset, untold
        final = self.where(self.chance(0.08), self.fresh("obs"), self.slid(obs))
        terminated, truncated, mask = self.chance(0.15), self.chance(0.1), self.chance(0.85)
        after = self.where(terminated | truncated, self.fresh("obs"), final)
        step = {name: self.fresh(name) for name in self.layout if name != "obs"}
        step |= {"obs": obs, "terminated": terminated.float(), "truncated": truncated, "mask": mask}
        if self.buffer.autoreset == "same_step":
            info = {"final_observation": final, "_final_observation": self.chance(0.7)}
            step |= {"next_obs": after, "info": info if self.random.random() < 0.8 else {}}
        else:
            step["next_obs"] = final
        self.add(**pytree.tree_map(lambda tensor: tensor.to(self.buffer.device), step))
        self.obs = self.where(mask, after, self.obs)

    def run(self, steps):
        for _ in range(steps):
            self.step()
        return self
