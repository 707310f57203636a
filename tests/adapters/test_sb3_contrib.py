"""Our TQC, CrossQ and QRDQN beside sb3-contrib's own."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.torch_layers import BatchRenorm1d
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

from rlbuffers import Prioritized
from rlbuffers.adapters import sb3 as ours
from rlbuffers.adapters.sb3_contrib._renorm import renormalize_without_waiting
from tests.adapters.test_sb3 import SPACES
from tests.adapters.test_sb3_algorithms import (
    SHARED,
    Custom,
    assert_learns_as_the_original,
    is_captured,
    make,
)
from tests.adapters.test_sb3_compiling import is_compiled
from tests.adapters.test_sb3_fidelity import SAME_BATCHES, pair
from tests.ops.conftest import run_python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Renormed(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.flatten = BatchRenorm1d(3, momentum=0.2)


NAMES = ["TQC", "CrossQ", "QRDQN"]
FEW = {"n_quantiles": 7}
SHORT_WARM_UP = {"policy_kwargs": {"renorm_warmup_steps": 4}}
CASES = {
    "TQC": ("TQC", {}),
    "TQC with gSDE": ("TQC", {"use_sde": True, "wrap": VecNormalize, "n_steps": 2}),
    "TQC with three critics": (
        "TQC",
        {"policy_kwargs": SHARED | FEW | {"n_critics": 3}, "ent_coef": 0.3, "tau": 0.3},
    ),
    "CrossQ": ("CrossQ", {}),
    "CrossQ past its warm-up": ("CrossQ", SHORT_WARM_UP | {"gradient_steps": 2, "n_steps": 2}),
    "CrossQ with gSDE": ("CrossQ", {"use_sde": True, "policy_delay": 2, "ent_coef": 0.3}),
    "CrossQ with a shared extractor": (
        "CrossQ",
        {"policy_kwargs": SHARED | {"features_extractor_class": Renormed}},
    ),
    "QRDQN": ("QRDQN", {}),
    "QRDQN on a dict": (
        "QRDQN",
        {"space": SPACES["dict"], "max_grad_norm": 0.1, "target_update_interval": 9},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_same_batches_and_noise_give_the_originals_weights_actions_and_logs(device, case):
    assert_learns_as_the_original(device, *CASES[case])


COMPILED = {"TQC": {}, "CrossQ": SHORT_WARM_UP, "QRDQN": {}, "SAC": {"use_sde": True}}


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_updates_give_the_originals_weights(device, name, request):
    if device.type == "cpu":  # the segments are still cut and checked, in far less time
        request.getfixturevalue("compiler")
    options = {"device": device, **COMPILED[name], **SAME_BATCHES}
    model = make(ours, name, compile=True, **options).learn(99)
    assert is_compiled(model) and model._n_updates == 30
    weights = (each.policy.state_dict() for each in (model, make(sb3, name, **options).learn(99)))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("affine", [True, False])
def test_renormalisation_has_the_originals_values_and_gradients_around_its_warm_up(affine):
    original = BatchRenorm1d(4, momentum=0.3, affine=affine, warmup_steps=2).double()
    original.scale.data.normal_(), original.bias.data.normal_()
    renormalize_without_waiting(mine := copy.deepcopy(original))
    assert type(mine) is not BatchRenorm1d
    for step in range(6):
        x = torch.randn(9, 4).double() * torch.tensor([0.01, 1, 30, step > 2]) + 9 * (step - 2)
        upstream, found = torch.randn(9, 4).double(), []
        for layer in (mine, original):
            y = layer(given := x.clone().requires_grad_())
            y.backward(upstream)
            found.append((y, given.grad, layer.scale.grad, layer.bias.grad, layer.state_dict()))
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", NAMES)
def test_priorities_follow_the_errors_and_weigh_the_loss(device, name):
    options = {"replay_buffer_kwargs": {"sampler": Prioritized(alpha=1, beta=1, eps=0)}}
    options["policy_kwargs"] = {"batch_norm": False} if name == "CrossQ" else FEW
    model = make(ours, name, device=device, learning_rate=0.0, gamma=0.0, **options)
    model.learn(60).train(30, 256)
    arena = model.replay_buffer.arena
    held = arena.get(arena.keys())
    reward = held.reward[:, None, None]  # with gamma 0, that is the target
    with torch.no_grad():
        if name == "QRDQN":
            q = model.quantile_net(held.obs).gather(2, held.action[:, None].expand(-1, 7, 1)).mT
        else:
            q = model.critic(held.obs, held.action / 2)
            q = torch.stack(q, 1) if name == "CrossQ" else q
    errors = (q - reward).mean(2).abs().amax(1)
    torch.testing.assert_close(arena.priorities(arena.keys()).float(), errors, rtol=1e-3, atol=1e-5)

    # With beta 1, the weights undo the priorities, up to a known factor.
    if name == "CrossQ":
        uniform = 0.5 * (q - reward).square().mean(0).sum()
    else:
        uniform = quantile_huber_loss(q, reward, sum_over_quantiles=name == "QRDQN")
    model.train(30, 256)
    logged = model.logger.name_to_value["train/loss" if name == "QRDQN" else "train/critic_loss"]
    assert logged == pytest.approx(float(uniform * errors.min() / errors.mean()), rel=0.06)
    assert is_captured(model)


@pytest.mark.parametrize("name", ["TQC", "CrossQ"])
def test_a_hook_on_the_critic_is_called_as_in_the_original(name):
    warnings.filterwarnings("ignore", ".*is not captured")
    found = []
    for model in pair(name, "cpu"):
        calls = []
        model.critic.register_forward_hook(lambda *_, seen=calls: seen.append(None))
        found.append((model.learn(36).policy.state_dict(), len(calls)))
    assert found[0][1] == {"TQC": 18, "CrossQ": 12}[name]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def freeze_the_entropy_coefficient(model):
    model.ent_coef_optimizer, model.ent_coef_tensor = None, torch.tensor(3.0)


def replace_the_critics_forward(model):
    forward = model.critic.forward
    model.critic.forward = lambda obs, action: forward(obs, -action)


@pytest.mark.parametrize("change", [freeze_the_entropy_coefficient, replace_the_critics_forward])
@pytest.mark.parametrize("name", ["TQC", "CrossQ"])
def test_a_change_between_trainings_acts_as_in_the_original(name, change):
    found = []
    for model in pair(name, "cpu"):
        change(model.learn(30))
        found.append(model.learn(30).policy.state_dict())
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_saved_models_and_pickled_policies_load_without_this_package(tmp_path, device):
    actions, buffer = [], {"sampler": Prioritized(alpha=0.3)}
    for name in NAMES:
        options = {} if name == "QRDQN" else {"use_sde": True}
        model = make(ours, name, device=device, replay_buffer_kwargs=buffer, **options).learn(18)
        model.save(tmp_path / name)
        actions += 2 * [model.predict(np.ones(3), deterministic=True)[0].tolist()]
        loaded = type(model).load(tmp_path / name, model.env, device).learn(81)
        assert (loaded.replay_buffer.arena.sampler.alpha, is_captured(loaded)) == (0.3, True)
        torch.save(model.policy, tmp_path / f"{name}.pt")
    program = f"""
        import sys, numpy, torch, sb3_contrib
        sys.modules["rlbuffers"] = None
        for name in {NAMES}:
            path = f"{tmp_path}/{{name}}"
            model = getattr(sb3_contrib, name).load(path, device="cpu")
            for each in model, torch.load(path + ".pt", "cpu", weights_only=False):
                print(each.predict(numpy.ones(3), deterministic=True)[0].tolist(), end=",")
    """
    printed = eval(run_python(program, CUDA_VISIBLE_DEVICES=""))
    torch.testing.assert_close(list(printed), actions, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_the_originals_saved_model_goes_on_with_our_buffer(tmp_path, name):
    (theirs := make(sb3, name).learn(15)).save(tmp_path / "model")
    kind = pickle.loads(pickle.dumps(type(make(ours, name))))
    assert is_captured(kind.load(tmp_path / "model", theirs.env, "cpu").learn(60))


@pytest.mark.parametrize("name", NAMES)
def test_a_buffer_of_ones_own_gives_the_originals_result_after_one_warning(name):
    options = {"replay_buffer_class": Custom, **({} if name == "QRDQN" else {"use_sde": True})}
    with pytest.warns(RuntimeWarning, match="its buffer is a Custom") as caught:
        mine = make(ours, name, **options).learn(39).policy.state_dict()
    theirs = make(sb3, name, **options).learn(39).policy.state_dict()
    torch.testing.assert_close(mine, theirs, rtol=1e-3, atol=1e-4)
    assert len(caught) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*NAMES, "SAC"])
def test_on_a_gpu_one_graph_draws_learns_and_sets_priorities(name):
    options = {"replay_buffer_kwargs": {"sampler": Prioritized()}, "wrap": VecNormalize}
    options |= {} if name == "QRDQN" else {"use_sde": True}
    model = make(ours, name, device="cuda", **options).learn(120)
    arena = model.replay_buffer.arena
    before = arena.priorities(arena.keys())
    model.train(3, 8)
    assert model._captured_graphs.draw_and_learn.captured
    assert not torch.equal(arena.priorities(arena.keys()), before)
