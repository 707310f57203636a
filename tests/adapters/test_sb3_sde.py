"""gSDE in our classes, beside SB3's own."""

import warnings

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.vec_env import DummyVecEnv

from rlbuffers.adapters import sb3 as ours
from tests.adapters.test_sb3_algorithms import assert_learns_as_the_original, make
from tests.adapters.test_sb3_fidelity import pair

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CASES = {
    "three environments": {},
    "one environment": {"wrap": lambda envs: DummyVecEnv([lambda: envs.envs[0]]), "train_freq": 3},
    "a period": {"sde_sample_freq": 2, "train_freq": 3, "gradient_steps": 3},
    "from the start": {"use_sde_at_warmup": True, "policy_kwargs": {"use_expln": True}},
    "one std for all actions": {"full_std": False},
}


@pytest.mark.parametrize("case", CASES)
def test_the_same_batches_and_noise_give_sb3s_weights_actions_and_logs(device, case, monkeypatch):
    options = CASES[case] | {"use_sde": True}
    if not options.pop("full_std", True):  # only a custom policy can ask for that
        make_actor = sb3.sac.policies.SACPolicy.make_actor

        def narrow(policy, *extractor):
            policy.actor_kwargs["full_std"] = False
            return make_actor(policy, *extractor)

        monkeypatch.setattr(sb3.sac.policies.SACPolicy, "make_actor", narrow)
    assert_learns_as_the_original(device, "SAC", options)


def test_predictions_keep_their_noise_until_it_is_reset(device):
    found, obs = [], np.ones((3, 3))
    for model in pair("SAC", device, use_sde=True):
        model.learn(45)
        found.append(actions := [])
        for count in (None, 3, 3, 1, 5, 3):
            count and model.policy.reset_noise(count)
            actions += [model.predict(obs)[0] for _ in range(7)]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert len(np.unique(np.round(found[0], 5), axis=0)) == 6


@pytest.mark.parametrize("count", [1, 4])
def test_a_loss_of_ones_own_reaches_the_std_through_the_noise(count):
    found = []
    for model in pair("SAC", "cpu", use_sde=True):
        model.learn(3)
        loss = 0
        for _ in range(2):
            model.actor.reset_noise(count)
            loss += model.actor(torch.ones(4, 3)).sum()
        found.append(torch.autograd.grad(loss, model.actor.log_std))
    torch.testing.assert_close(*found)


class Doubled(StateDependentNoiseDistribution):
    def get_noise(self, latent_sde):
        return 2 * super().get_noise(latent_sde)


def test_a_distribution_of_ones_own_is_kept():
    warnings.filterwarnings("ignore", ".*is not captured")
    found = []
    for model in pair("SAC", "cpu", use_sde=True):
        model.actor.action_dist.__class__ = Doubled
        found.append(model.learn(60).policy.state_dict())
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    plain = make(ours, "SAC", use_sde=True).learn(60).policy.state_dict()
    assert not torch.allclose(plain["actor.log_std"], found[0]["actor.log_std"], atol=1e-4)
