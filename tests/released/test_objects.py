"""Pickles and saved files of every release open whole, and work on as they did when written."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlbuffers import Batch, Field, Hindsight, ReplayBuffer
from rlbuffers.adapters import sb3
from rlbuffers.ops import BadIndexError
from tests.released import observe, user_code
from tests.released.conftest import assert_holds, stored

# Arithmetic differs a little between processors and between releases of torch.
ROUNDING = 1e-4


def unpickled(path):
    return pickle.loads(path.read_bytes())


def relabel_of(expected):
    """A file holds no code, so the user passes the same `Hindsight` again."""
    if "stored.settings.relabel.class" not in expected:
        return None
    settings = (expected[f"stored.settings.relabel.{name}"] for name in ("strategy", "ratio"))
    return Hindsight(user_code.goal_reward, user_code.goal_reached, *settings)


@stored("buffers/*.pkl")
def test_a_pickled_buffer_goes_on(path, expected):
    assert_holds(observe.replay_buffer(unpickled(path)), expected)


@stored("buffers/*.rlbuffer")
def test_a_saved_buffer_goes_on(path, expected):
    buffer = ReplayBuffer.load(path, device="cpu", relabel=relabel_of(expected))
    assert_holds(observe.replay_buffer(buffer), expected)


@stored("buffers/*.pt")
def test_a_state_dict_fills_an_empty_buffer(path, expected):
    like = unpickled(path.with_suffix(".pkl"))
    names = ("num_envs", "autoreset", "sampler", "relabel", "device")
    buffer = ReplayBuffer(like.capacity, like.fields, **{n: getattr(like, n) for n in names})
    buffer.load_state_dict(torch.load(path, weights_only=True))
    assert_holds(observe.replay_buffer(buffer), expected)


@stored("objects/settings.pkl")
def test_pickled_fields_and_samplers_build_a_buffer(path, expected):
    settings = unpickled(path)
    assert_holds(settings, expected)
    assert settings["fields"]["log_prob"] == Field((), "float32")
    for sampler in settings["samplers"]:
        buffer = ReplayBuffer(20, settings["fields"], num_envs=2, sampler=sampler, device="cpu")
        observe.add_to_buffer(buffer, 0)
        assert set(buffer.sample(100).reward.tolist()) == {0, 0.25}


@stored("objects/samplers.pkl")
def test_pickled_samplers_draw_as_they_did(path, expected):
    assert_holds(observe.samplers(unpickled(path)), expected)


@stored("objects/batch.pt")
def test_a_saved_batch_loads_with_weights_only(path, expected):
    batch = torch.load(path, weights_only=True)
    assert isinstance(batch, Batch)
    assert_holds(Batch.cat(batch.split(2)), expected)


@stored("objects/arena.pkl")
def test_a_pickled_arena_is_read_written_and_moved(path, expected):
    assert_holds(observe.arena(unpickled(path)), expected)


@stored("adapters/sb3_*.pkl")
def test_stable_baselines3_loads_its_buffer_and_learns(path, expected):
    model = user_code.sb3_model(observe.CLASSIC_OBSERVATIONS[path.stem], {})
    model.load_replay_buffer(path)
    assert_holds(observe.classic_adapter(model.replay_buffer, path.stem), expected)
    weights = observe.norms(model.q_net.parameters())
    model.learn(4)
    assert model.replay_buffer.arena.stats()["added"] == expected["later.stats.added"] + 4
    assert observe.norms(model.q_net.parameters()) != weights
    model.replay_buffer.reset()
    observe.add_to_classic(model.replay_buffer, path.stem, 0)
    assert model.replay_buffer.size() == 1


@stored("sb3/*.zip")
def test_a_model_of_stable_baselines3_loads_with_its_buffer_and_learns(path, expected):
    model = getattr(sb3, path.stem).load(path, gym.make(user_code.SB3_MODELS[path.stem][0]), "cpu")
    assert model.replay_buffer.n_steps == expected["settings.n_step"]
    model.load_replay_buffer(path.with_suffix(".pkl"))
    assert_holds(observe.sb3_model(model), expected, ROUNDING)
    arena, scale = model.replay_buffer.arena, 1 if path.stem == "DQN" else 2  # Pendulum's torque
    largest = scale * np.abs(expected["buffer.actions"]).max()
    assert arena.get(arena.keys()).action.abs().max() == pytest.approx(largest)
    weights = observe.norms(model.policy.parameters())
    model.learn(4, reset_num_timesteps=False)
    assert model.replay_buffer.arena.stats()["added"] == expected["steps"] + 4
    assert observe.norms(model.policy.parameters()) != weights


@stored("adapters/cleanrl.pkl")
def test_a_pickled_cleanrl_buffer_goes_on(path, expected):
    assert_holds(observe.classic_adapter(unpickled(path), "cleanrl"), expected)


@stored("adapters/torchrl.pkl")
def test_a_pickled_torchrl_buffer_goes_on(path, expected):
    assert_holds(observe.torchrl_adapter(unpickled(path)), expected)


@stored("objects/model.pt")
def test_a_whole_model_computes_learns_and_names_its_tables(path, expected):
    model = torch.load(path, weights_only=False)
    assert model.fused.explain().startswith("torch:")
    assert_holds(observe.model(model), expected, ROUNDING)
    for table, name in [(model.strict, "state"), (model.replaced_table, "replaced_table")]:
        with pytest.raises(BadIndexError, match=f"{name} got index 5"):
            table(torch.tensor([5]))


@stored("agents/*.pt")
def test_a_whole_agent_acts_and_learns_as_it_did(path, expected):
    saved = torch.load(path, weights_only=False)
    assert_holds(observe.agent(saved["agent"], saved["batch"], path.stem), expected, ROUNDING)


@stored("agents/*.pt")
def test_a_whole_agent_explores_and_learns_like_a_new_one_with_its_state(path, expected):
    """This holds the options that only show under noise, whatever noise a seed gives."""
    saved = torch.load(path, weights_only=False)
    old, batch, new = saved["agent"], saved["batch"], user_code.AGENTS[path.stem]()
    new.load_state_dict(old.state_dict())
    for source, target in zip(old.optimizers(), new.optimizers(), strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))

    def go_on(agent):
        torch.manual_seed(0)
        learned = observe.learning(agent, batch)
        return learned | observe.actions(agent, observe.first_obs(agent, batch), explore=True)

    assert_holds(go_on(old), observe.as_json(go_on(new)))
