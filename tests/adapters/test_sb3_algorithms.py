"""Our DQN, SAC, TD3 and DDPG beside SB3's own."""

import copy
import gc
import weakref

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

from rlbuffers import Prioritized
from rlbuffers.adapters import sb3 as ours
from rlbuffers.adapters import sb3_contrib as our_contrib
from rlbuffers.adapters.sb3 import ArenaReplayBuffer
from tests.adapters.test_sb3 import SPACES, VECTOR, Noise, noise_envs
from tests.ops.conftest import run_python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NAMES = ["DQN", "SAC", "TD3", "DDPG"]
CONTRIB = {ours: our_contrib, sb3: sb3_contrib}


def make(library, name, space=VECTOR, wrap=lambda envs: envs, policy_kwargs=(), **options):
    space.seed(0)
    envs = wrap(noise_envs(space, spaces.Discrete(3) if "DQN" in name else spaces.Box(-2, 2, (2,))))
    options = {"buffer_size": 900, "batch_size": 8, "learning_starts": 9, "seed": 0} | options
    options = {"train_freq": 1, "device": "cpu", "learning_rate": 1e-3} | options
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    policy_kwargs = {"net_arch": [16], **dict(policy_kwargs)}
    if name == "CrossQ":
        # The gradient of a bias before a batch norm is nothing but rounding. With its usual eps,
        # Adam makes whole steps of that.
        policy_kwargs["optimizer_kwargs"] = {"betas": (0.5, 0.999), "eps": 1e-3}
    library = CONTRIB[library] if name in our_contrib.__all__ else library
    return getattr(library, name)(policy, envs, policy_kwargs=policy_kwargs, **options)


def is_captured(model):
    graphs = model._captured_graphs
    return graphs.learn.captured or graphs.draw_and_learn.captured


class Normed(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.layers = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Dropout(0.2))

    def forward(self, obs):
        return self.layers(obs)


class Logs(BaseCallback):
    """Keeps what a callback sees, and changes a hyperparameter on the way."""

    def _on_training_start(self):
        self.seen = []

    def _on_step(self):
        self.model.gamma = 0.9 if self.n_calls > 12 else self.model.gamma
        self._on_training_end()
        return True

    def _on_training_end(self):
        logged = self.logger.name_to_value.items()
        self.seen.append({k: float(v) for k, v in logged if not k.startswith("time/")})


SHARED = {"features_extractor_class": Normed, "share_features_extractor": True}
CASES = {
    **{name: (name, {}) for name in NAMES},
    "DQN with batch norm": ("DQN", {"policy_kwargs": {"features_extractor_class": Normed}}),
    "DQN with n steps": ("DQN", {"n_steps": 3, "target_update_interval": 9, "max_grad_norm": 0.1}),
    "SAC with a shared extractor": ("SAC", {"policy_kwargs": SHARED, "ent_coef": 0.3}),
    "SAC with a schedule": ("SAC", {"learning_rate": lambda left: 1e-2 * left, "tau": 0.3}),
    "SAC with several steps": ("SAC", {"gradient_steps": 3, "target_update_interval": 2}),
    "TD3 with a shared extractor": ("TD3", {"policy_kwargs": SHARED, "policy_delay": 3}),
    "TD3 normalised": ("TD3", {"wrap": VecNormalize, "n_steps": 2}),
    "DQN on a dict": ("DQN", {"space": SPACES["dict"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_same_batches_and_noise_give_sb3s_weights_actions_and_logs(device, case):
    assert_learns_as_the_original(device, *CASES[case])


def assert_learns_as_the_original(device, name, options):
    """Over 27 updates or more, of which all but the first few are replays."""
    outcomes = []
    for library in (ours, sb3):
        if library is sb3:  # the same seed draws the same batches
            buffer = {"seed": 0, "n_steps": options.get("n_steps", 1), "gamma": 0.99}
            options = options | {"n_steps": 1, "replay_buffer_kwargs": buffer}
            options["replay_buffer_class"] = ArenaReplayBuffer
        model, logs = make(library, name, device=device, **options), Logs()
        model.learn(90, logs)
        outcomes.append((model.policy.state_dict(), logs.seen, model.replay_buffer.actions.copy()))
        assert library is sb3 or is_captured(model)
        assert library is sb3 or "DQN" in name or model._captured_graphs.acting.run.captured
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_priorities_follow_the_errors_and_weigh_the_loss(device, name):
    options = {"replay_buffer_kwargs": {"sampler": Prioritized(alpha=1, beta=1)}, "tau": 0.0}
    model = make(ours, name, device=device, learning_rate=0.0, gamma=0.0, **options)
    model.learn(60).train(40, 256)
    arena = model.replay_buffer.arena

    def errors_of(batch):  # with gamma 0, the target is the reward
        with torch.no_grad():
            if name == "DQN":
                q = model.q_net(batch.obs).gather(1, batch.action)
            else:
                q = torch.cat(model.critic(batch.obs, batch.action / 2), 1)
        return (q - batch.reward[:, None]).abs()

    errors, batch = errors_of(arena.get(arena.keys())), arena.sample(50)
    expected = (errors.amax(1).min() + 1e-6) / (errors_of(batch).amax(1) + 1e-6)
    torch.testing.assert_close(batch.weight, expected, rtol=1e-2, atol=0)

    # With beta 1, the weights undo the priorities, up to a known factor.
    each = (
        nn.functional.smooth_l1_loss(errors, 0 * errors) if name == "DQN" else (errors**2).mean(0)
    )
    uniform = each.sum() * (0.5 if name == "SAC" else 1)
    model.train(40, 256)
    logged = model.logger.name_to_value["train/loss" if name == "DQN" else "train/critic_loss"]
    factor = errors.amax(1).min() / errors.amax(1).mean()
    assert logged == pytest.approx(float(uniform * factor), rel=0.06)
    assert is_captured(model)


def test_a_saved_model_loads_without_this_package_and_with_it_keeps_its_options(tmp_path, device):
    buffer = {"sampler": Prioritized(alpha=0.3), "store": {"obs": "float32"}}
    options = {"n_steps": 2, "optimize_memory_usage": True, "replay_buffer_kwargs": buffer}
    models = [make(ours, name, device=device, **options).learn(45) for name in NAMES]
    actions = []
    for model in models:
        model.save(tmp_path / type(model).__name__)
        actions.append(model.predict(np.ones(3), deterministic=True)[0].tolist())
        loaded = type(model).load(tmp_path / type(model).__name__, model.env, device)
        arena = loaded.learn(45).replay_buffer.arena
        assert (arena.sampler.alpha, arena.n_step, is_captured(loaded)) == (0.3, 2, True)
    program = f"""
        import sys, numpy, gymnasium, stable_baselines3 as sb3
        sys.modules["rlbuffers"] = None
        for name in {NAMES}:
            model = getattr(sb3, name).load(f"{tmp_path}/{{name}}", device="cpu")
            print(model.predict(numpy.ones(3), deterministic=True)[0].tolist(), end=",")
            assert model.replay_buffer.n_steps == 2
            for state in model.get_parameters().values():
                for group in state.get("param_groups", []):
                    assert (group["lr"], group["capturable"], group["fused"]) == (1e-3, False, None)
    """
    printed = eval(run_python(program, CUDA_VISIBLE_DEVICES=""))
    torch.testing.assert_close(list(printed), actions, rtol=1e-4, atol=1e-5)


def test_sb3s_own_saved_model_goes_on_with_our_buffer(tmp_path):
    theirs = make(sb3, "SAC", n_steps=2).learn(15)
    theirs.save(tmp_path / "model")
    model = ours.SAC.load(tmp_path / "model", theirs.env, "cpu").learn(45)
    assert (model.replay_buffer.arena.n_step, is_captured(model)) == (2, True)


IMAGE = spaces.Box(0, 255, (20, 20, 3), np.uint8)
STACKS = {
    "transposed": (IMAGE, lambda envs: VecFrameStack(envs, 4), (4, 0)),
    "small": (spaces.Box(0, 255, (7, 7, 3), np.uint8), lambda envs: VecFrameStack(envs, 4), (4, 2)),
    "normalised": (VECTOR, lambda envs: VecNormalize(VecFrameStack(envs, 3)), (3, 0)),
    "integers": (
        spaces.Box(0, 99, (3,), np.int64),
        lambda envs: VecNormalize(VecFrameStack(envs, 2)),
        (2, 0),
    ),
    "gymnasium": (
        VECTOR,
        lambda envs: DummyVecEnv([lambda: gym.wrappers.FrameStackObservation(envs.envs[0], 2)]),
        (2, 0),
    ),
}


@pytest.mark.parametrize("case", STACKS)
def test_the_frame_stack_is_read_from_the_environment(case):
    space, wrap, expected = STACKS[case]
    arena = make(ours, "DQN", space, wrap, learning_starts=99).learn(60).replay_buffer.arena
    field = arena.fields["obs"]
    assert (field.stack, field.stack_axis, len(arena), arena.stats()["breaks"]) == (
        *expected,
        60,
        0,
    )


def test_a_step_after_an_evaluation_on_the_training_environment_is_left_out():
    model = make(ours, "DQN", wrap=lambda envs: VecFrameStack(envs, 3), learning_starts=99).learn(6)
    model.env.step(np.zeros(3, int))
    with pytest.warns(RuntimeWarning, match="A step was left out"):
        model.learn(9, reset_num_timesteps=False)
    assert 12 <= len(model.replay_buffer.arena) < 15


def test_frames_that_never_slide_raise():
    model = make(ours, "DQN", wrap=lambda envs: VecFrameStack(envs, 2), learning_starts=99).learn(6)
    model.set_env(noise_envs(model.observation_space, model.action_space))
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="do not slide"):
        model.learn(60)


def test_a_model_follows_its_policy_and_frees_its_buffer_at_once():
    model, other = make(ours, "TD3").learn(45), make(ours, "TD3", seed=1)
    obs, twin = np.ones((3, 3)), copy.copy(model)
    for each in (twin, model):
        each.policy = other.policy
        torch.testing.assert_close(each.predict(obs), other.policy.predict(obs))
    arena = weakref.ref(model.replay_buffer.arena)
    gc.collect()  # SB3's callbacks are in circles with their model
    del model, twin, each
    assert arena() is None


class Custom(ReplayBuffer):
    pass


class Doubling(VecNormalize):
    def normalize_reward(self, reward):
        return 2 * reward


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"replay_buffer_class": Custom}, "its buffer is a Custom"),
        ({"wrap": Doubling}, "Doubling normalises in its own way"),
    ],
)
def test_what_cannot_be_sped_up_gives_sb3s_result_after_one_warning(options, reason):
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        mine = make(ours, "SAC", **options).learn(45).policy.state_dict()
    torch.testing.assert_close(mine, make(sb3, "SAC", **options).learn(45).policy.state_dict())
    assert len(caught) == 1


def test_a_sampler_is_never_ignored():
    options = {"replay_buffer_kwargs": {"sampler": Prioritized()}}
    with pytest.raises(ValueError, match="sampler cannot be honoured: its buffer is a Custom"):
        make(ours, "DQN", replay_buffer_class=Custom, **options)
    with pytest.raises(ValueError, match="import the algorithm from rlbuffers"):
        make(sb3, "DQN", replay_buffer_class=ArenaReplayBuffer, **options)


def test_predict_takes_and_refuses_what_sb3_does(device, validating):
    mine, theirs = (make(library, "SAC", device=device) for library in (ours, sb3))
    for obs in [np.ones(3), np.ones((1, 3)), np.ones((5, 3), np.float32), [1.0, 2.0, 3.0]] * 6:
        torch.testing.assert_close(*(m.predict(obs, deterministic=True) for m in (mine, theirs)))
    assert mine._captured_graphs.acting.run.captured
    with pytest.raises(ValueError, match="Unexpected observation shape"):
        mine.predict(np.ones(4))
    with pytest.raises(ValueError, match="invalid values"):
        mine.predict(np.full(3, np.nan), deterministic=True)


@pytest.mark.parametrize("library", [ours, sb3])
def test_a_model_whose_buffer_would_not_fit_loads_and_predicts(library, tmp_path):
    options = {"buffer_size": 2 * 10**9, "replay_buffer_class": ArenaReplayBuffer}
    env = Noise(IMAGE, spaces.Discrete(3))
    library.DQN("MlpPolicy", env, **options).save(tmp_path / "model")
    model = library.DQN.load(tmp_path / "model", env)
    assert model.predict(IMAGE.sample())[0] in range(3)
    with pytest.raises(MemoryError):
        model.learn(1)
