"""The keyword `compile` of our classes for SB3."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch

from rlbuffers.adapters import sb3 as ours
from tests.adapters.test_sb3_algorithms import NAMES, make
from tests.adapters.test_sb3_fidelity import SAME_BATCHES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def is_compiled(model):
    graphs = model._captured_graphs
    return graphs.learn.compiled or graphs.draw_and_learn.compiled


@pytest.mark.parametrize("name", NAMES)
def test_compiled_updates_give_sb3s_weights(device, name):
    model = make(ours, name, device=device, compile=True, **SAME_BATCHES).learn(90)
    assert is_compiled(model) and model._n_updates >= 26
    original = make(sb3, name, device=device, **SAME_BATCHES).learn(90)
    weights = (each.policy.state_dict() for each in (model, original))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


def test_by_default_a_gpu_compiles_once_enough_updates_are_asked_for(device, compiler, monkeypatch):
    monkeypatch.setattr("rlbuffers.graphs.captured.REPLAYS_THAT_REPAY_COMPILING", 50)
    model = make(ours, "DQN", device=device, train_freq=2, gradient_steps=3, learning_starts=0)
    steps = 20 * model.n_envs  # for 30 updates
    found = [is_compiled(model.learn(steps, reset_num_timesteps=False)) for _ in range(2)]
    assert found == [False, device.type == "cuda"]


def test_the_choice_is_saved_and_can_be_changed_on_loading(tmp_path):
    make(ours, "SAC", compile=True).save(path := tmp_path / "model")
    assert [ours.SAC.load(path).compile, ours.SAC.load(path, compile=False).compile] == [
        True,
        False,
    ]
    assert type(sb3.SAC.load(path)) is sb3.SAC


def test_a_batch_that_comes_once_or_is_large_leaves_no_memory_behind():
    model = make(ours, "TD3")
    for size in (5, 6, 7, 7, 1 << 20, 1 << 20):
        assert model.predict(np.zeros((size, 3)))[0].shape == (size, 2)
    assert len(model._captured_graphs.acting._trips) == 1


def test_a_mode_of_torch_compile_is_refused():
    with pytest.raises(ValueError, match="True, False or None, not 'max-autotune'"):
        make(ours, "SAC", compile="max-autotune")
