"""What an object holds and does, seen through public names alone.

The writer records this for each object that it has just stored, and the tests compare it with the
same for the object that they open. So a function here may gain results, but must keep those it has.
Nothing here depends on which transitions a seed draws, or on the order of `keys()`.
"""

import json
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch.utils import _pytree as pytree

from rlbuffers import Field, Hindsight, LossAdjusted, Prioritized, ReplayBuffer
from rlbuffers.training import load_policy
from tests.released import user_code
from tests.released.user_code import STEPS, scripted_step

DRAWS = 200_000

_SETTINGS = {
    Field: ("shape", "dtype", "store", "overflow", "stack", "stack_axis"),
    Prioritized: ("alpha", "beta", "eps"),
    LossAdjusted: ("alpha",),
    Hindsight: ("reward_fn", "terminated_fn", "strategy", "ratio"),
}


def as_json(value, name=""):
    """A nest as a flat dict from dotted names to values that JSON can hold."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return {name: value.tolist(), f"{name}:dtype": str(value.dtype)}
    if type(value) in _SETTINGS:
        settings = {key: getattr(value, key) for key in _SETTINGS[type(value)]}
        return as_json({"class": type(value), **settings}, name)
    if isinstance(value, tuple) and value:
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        parts = (as_json(part, f"{name}.{key}".lstrip(".")) for key, part in value.items())
        return {key: leaf for part in parts for key, leaf in part.items()}
    if isinstance(value, torch.dtype | torch.device | tuple):
        return {name: str(value)}
    return {name: value.__name__ if callable(value) else value}


def as_rows(*nests):
    """The tensors [B, ...] of the nests side by side, as one array [B, columns]."""
    leaves = [leaf.reshape(len(leaf), -1).double() for leaf in pytree.tree_leaves(nests)]
    return torch.cat(leaves, 1).numpy()


def distinct(rows):
    """The positions of the distinct rows in sorted order, and the share that each has."""
    order = np.lexsort(rows.T[::-1])
    starts = np.flatnonzero(np.r_[True, np.diff(rows[order], axis=0).any(1)])
    return torch.from_numpy(order[starts]), np.diff(starts, append=len(rows)) / len(rows)


def sorted_batch(buffer):
    batch = buffer.get(buffer.keys())
    rows = as_rows(batch.reward, batch.obs, batch.action, batch.next_obs)
    return batch[torch.from_numpy(np.lexsort(rows.T[::-1]))]


def contents(buffer):
    names = ("capacity", "fields", "num_envs", "autoreset", "n_step", "gamma", "sampler", "relabel")
    return {
        "settings": {name: getattr(buffer, name) for name in names},
        "stats": buffer.stats(),
        "transitions": {k: v for k, v in sorted_batch(buffer).items() if k != "key"},
    }


def draws(buffer):
    """All that `sample` can give, and how often. The shares show the priorities."""
    batch = buffer.sample(DRAWS)
    columns = {"reward": batch.reward, "terminated": batch.terminated, "weight": batch.weight}
    if buffer.relabel:
        # What was recorded lacks the crashes of relabelled steps, which those releases dropped.
        goal, own = batch.next_obs["desired_goal"], buffer.get(batch.key).next_obs["desired_goal"]
        reached = user_code.goal_reached(batch.next_obs["achieved_goal"], goal)
        columns["terminated"] = batch.terminated & (reached | (goal == own).all(1))
        columns = dict(batch.obs) | columns
    first, shares = distinct(as_rows(columns))
    return {name: column[first] for name, column in columns.items()} | {"share": shares}


def before_and_after(buffer, add):
    """The next steps must continue the open episodes, and get the highest priority so far."""
    before = contents(buffer) | {"draws": draws(buffer)}
    for t in range(STEPS, STEPS + 3):
        add(t)
    if buffer.sampler:
        buffer.update_priorities(sorted_batch(buffer).key[:2], torch.tensor([0.5, 3.0]))
    return {"stored": before, "later": contents(buffer) | {"draws": draws(buffer)}}


def add_to_buffer(buffer, t):
    by_obs = {"pixels": user_code.nested, "achieved_goal": user_code.goals}
    obs = buffer.fields["obs"]
    keys = obs if isinstance(obs, Mapping) else ()
    observation = next((by_obs[key] for key in by_obs if key in keys), user_code.vector)
    step = scripted_step(t, buffer.num_envs or 1, observation)
    if buffer.autoreset == "next_step" and t:  # the step that resets starts at the final obs
        last = scripted_step(t - 1, buffer.num_envs, observation)
        ended = np.logical_or(last["terminated"], last["truncated"])
        step["obs"][ended] = last["next_obs"][ended]
    if "log_prob" in buffer.fields:
        step["log_prob"] = -step["reward"]
    buffer.add(**(step if buffer.num_envs else pytree.tree_map(lambda leaf: leaf[0], step)))


def replay_buffer(buffer):
    return before_and_after(buffer, partial(add_to_buffer, buffer))


CLASSIC_OBSERVATIONS = {
    "sb3_box": user_code.vector,
    "sb3_dict": user_code.pixels_and_vector,
    "cleanrl": partial(user_code.frames, stack=4),
}


def add_to_classic(adapter, name, t):
    step = scripted_step(t, 2, CLASSIC_OBSERVATIONS[name])
    done = step["terminated"] | step["truncated"]
    infos = [{"TimeLimit.truncated": flag} for flag in step["truncated"]]
    adapter.add(step["obs"], step["next_obs"], step["action"], step["reward"], done, infos)


def classic_adapter(adapter, name):
    """The buffer of Stable-Baselines3 or of CleanRL."""
    samples = {k: v for k, v in adapter.sample(2000)._asdict().items() if v is not None}
    first, _ = distinct(as_rows(samples["rewards"]))
    facts = {key: getattr(adapter, key) for key in ("pos", "full", "buffer_size", "n_envs")}
    facts |= {"size": adapter.size(), "samples": pytree.tree_map(lambda v: v[first], samples)}
    return facts | before_and_after(adapter.arena, partial(add_to_classic, adapter, name))


def sb3_model(model):
    """With its buffer, as Stable-Baselines3 sees that."""
    buffer, arena = model.replay_buffer, model.replay_buffer.arena
    arrays = ("observations", "next_observations", "actions", "rewards", "dones")
    optimizers = [state for name, state in model.get_parameters().items() if "optimizer" in name]
    return {
        "actions": model.predict(buffer.observations[:, 0].copy(), deterministic=True)[0],
        "optimizer_states": norms(pytree.tree_leaves([each["state"] for each in optimizers])),
        "steps": model.num_timesteps,
        "buffer": {name: np.array(getattr(buffer, name)) for name in arrays},
        "settings": {name: getattr(arena, name) for name in ("n_step", "gamma", "sampler")},
        "priorities": arena.priorities(arena.keys()).sort()[0] if arena.sampler else None,
    }


def samplers(samplers):
    """The shares of an episode of four steps and one of two, and the weights of single draws."""
    found = {}
    for name, sampler in samplers.items():
        fields = {"obs": Field((), "float32"), "action": Field((), "int64")}
        buffer = ReplayBuffer(8, fields, sampler=sampler, device="cpu")
        for t in range(6):
            buffer.add(t, t, t, t + 1, t == 3, False)
        if isinstance(sampler, Prioritized):
            buffer.update_priorities(buffer.keys(), [0.0, 1, 2, 3, 4, 5])
        found[name] = draws(buffer)
    return found


def add_to_torchrl(adapter, t):
    from tensordict import TensorDict

    step = scripted_step(t, 2, user_code.vector)
    following = {
        "observation": step["next_obs"],
        "reward": step["reward"][:, None].astype(np.float32),
        "terminated": step["terminated"][:, None],
        "done": (step["terminated"] | step["truncated"])[:, None],
    }
    root = {"observation": step["obs"], "action": step["action"], "log_prob": -step["reward"]}
    adapter.extend(TensorDict({**root, "next": following}, [2]).unsqueeze(1))


def torchrl_adapter(adapter):
    samples = adapter.sample(2000)
    first, _ = distinct(as_rows(samples["next", "reward"]))
    facts = {"samples": samples[first].exclude("index").to_dict(), "batch": len(adapter.sample())}
    one = samples[first[:1]].set("error", torch.tensor([2.0]))
    adapter.update_tensordict_priority(one)
    return facts | before_and_after(adapter.arena, partial(add_to_torchrl, adapter))


def arena(arena):
    def values(arena):
        return {name: pytree.tree_map(torch.clone, arena[name]) for name in ("a", "b", "nest")}

    stored, snapshot = values(arena), arena.to("cpu")
    arena["b"] = [7, 8]
    return {"stored": stored, "snapshot": values(snapshot), "block_later": arena.block}


def model(model):
    image = (torch.arange(5 * 64) * 37 % 256).to(torch.uint8).view(5, 4, 4, 4)
    ids = torch.arange(5)  # the last two are bad for the lenient table
    output = model(image, ids)
    output.square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    return {
        "classes": {name: type(layer) for name, layer in model.named_children()},
        "workspace_limit": model.fused.workspace_limit,
        "output": output,
        "output_after_a_step": model(image, ids),
    }


def norms(tensors):
    """Sorted, so that they depend neither on the tensors' names nor on their order."""
    return sorted(float(tensor.detach().double().norm()) for tensor in tensors)


@torch.no_grad()
def actions(agent, obs, explore=False):
    """Two steps on the same observations, so that a recurrent state counts."""
    count = len(pytree.tree_leaves(obs)[0])
    first, state = agent.act(obs, agent.initial_state(count), torch.ones(count).bool(), explore)
    second, state = agent.act(obs, state, torch.zeros(count).bool(), explore)
    return {"first": first, "second": second, "state": state}


def first_obs(agent, batch):
    return batch.obs[:, 0] if agent.sequence_length else batch.obs


def learning(agent, batch):
    """Enough updates for a target network or a delayed policy to move."""
    agent.on_step(300)
    errors = [agent.update(batch)["td_error"] for _ in range(3)]
    return {"td_errors": torch.stack(errors), "weights": norms(agent.parameters())}


def agent(agent, batch, name):
    states = [state for optimizer in agent.optimizers() for state in optimizer.state.values()]
    found = {
        "actions": actions(agent, first_obs(agent, batch)),
        "weights": norms(agent.parameters()),
        "optimizer_states": norms(pytree.tree_leaves(states)),
    }
    draws_noise = name in ("dqn_rainbow", "sac", "td3", "td3_fast")
    return found if draws_noise else found | {"later": learning(agent, batch)}


def policy(policy, obs):
    """Two calls, so that a recurrent state counts, and a third after it is forgotten."""
    first, second = policy(obs), policy(obs)
    return {"first": first, "second": second, "afresh": policy(obs, is_first=True)}


def priorities(buffer):
    """As `draws`, for transitions from an environment, whose rewards repeat."""
    batch = buffer.sample(DRAWS)
    first, shares = distinct(as_rows(batch.obs, batch.action))
    return {"weight": batch.weight[first], "share": shares}


def newest_buffer(run):
    newest = max((run / "checkpoints").glob("step_*"))
    # `load` wants a Hindsight where there was one, and `get` never calls its functions.
    has_goals = "rlbuffers.Hindsight" in (run / "config.yaml").read_text()
    relabel = Hindsight(user_code.goal_reward) if has_goals else None
    return ReplayBuffer.load(newest / "buffer_0.rlbuffer", device="cpu", relabel=relabel)


def run_folder(run, obs):
    buffer, result = newest_buffer(run), json.loads((run / "result.json").read_text())
    return {
        "result": {key: result[key] for key in ("env_steps", "updates")},
        "policy": policy(load_policy(run), obs),
        "best_policy": policy(load_policy(run / "checkpoints/best"), obs),
        "buffer": {key: value for key, value in contents(buffer).items() if key != "settings"},
        "priorities": priorities(buffer) if buffer.sampler else None,
    }


def lightning(trainer, buffer):
    return contents(buffer) | {
        "priorities": priorities(buffer),
        "module": trainer.lightning_module.state_dict(),
        "global_step": trainer.global_step,
    }
