import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import MultiStep
from torchrl.envs import CatFrames, GymEnv, SerialEnv, TransformedEnv
from torchrl.objectives.value import TD0Estimator

from rlbuffers.adapters.torchrl import ArenaReplayBuffer


def collected(**options):
    envs = SerialEnv(2, lambda: GymEnv("Pendulum-v1", max_episode_steps=7))
    envs = TransformedEnv(envs, CatFrames(2, dim=-1, in_keys=["observation"]))
    collector = Collector(envs, None, frames_per_batch=20, total_frames=40, **options)
    return [steps.clone() for steps in collector]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flatten", [False, True])
def test_samples_are_the_collectors_steps_as_views_of_one_block(device, flatten):
    rounds, buffer = collected(), ArenaReplayBuffer(200, frame_stack=2, device=device)
    for steps in rounds:
        buffer.extend(steps.reshape(-1) if flatten else steps)
    everything, sample = torch.cat(rounds, 1).reshape(-1), buffer.sample(200)
    views = [sample["observation"], sample["next", "observation"], sample["next", "reward"]]
    assert len({view.untyped_storage().data_ptr() for view in views}) == 1
    assert len(buffer) == 40

    sample = sample.cpu()
    right = everything[(sample["action"] == everything["action"].T).int().argmax(1)]
    keys = ["observation", ("collector", "traj_ids")]
    keys += [("next", name) for name in ("observation", "reward", "terminated")]
    for key in keys if flatten else [*keys, ("next", "done"), ("next", "truncated")]:
        torch.testing.assert_close(sample[key], right[key], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_torchrl_discounts_n_step_returns_as_we_do():
    buffer = ArenaReplayBuffer(200, n_step=3, gamma=0.5, device="cpu")
    buffer.extend(collected()[0])
    sample = buffer.sample(50)
    value = TensorDictModule(lambda obs: obs[..., :1] * 0 + 1, ["observation"], ["state_value"])
    target = TD0Estimator(gamma=0.5, value_network=value).value_estimate(sample.clone())
    batch = buffer.arena.get(sample["index"])
    assert batch.steps.unique().tolist() == [1, 2, 3]
    torch.testing.assert_close(target, batch.reward + batch.discount[:, None])


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_honoured_is_named():
    with pytest.raises(ValueError, match="cannot honour prefetch"):
        ArenaReplayBuffer(10, prefetch=2)
    buffer, (first, second) = ArenaReplayBuffer(200), collected()
    buffer.extend(first)
    with pytest.raises(ValueError, match="surprise"):
        buffer.extend(second.set("surprise", second["action"]))
    with pytest.raises(ValueError, match="MultiStep cannot be honoured"):
        buffer.extend(collected(postproc=MultiStep(0.9, 3))[0])
    assert len(buffer) == 20


@pytest.mark.filterwarnings("ignore")
def test_split_trajectories_go_in_without_their_padding():
    buffer = ArenaReplayBuffer(200, frame_stack=2)
    for steps in collected(split_trajs=True):
        buffer.extend(steps)
    assert len(buffer) == 40
