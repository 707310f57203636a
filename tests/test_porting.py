"""The page on porting gives the batches that each algorithm's own replay code describes."""

import numpy as np
import pytest
import torch

from tests.replay.support.helpers import chi_square_p
from tests.test_docs import ROOT, code_of

EPISODES = [np.arange(6), 100 + np.arange(41)]  # observations; a step's reward is its next one


@pytest.fixture(scope="module")
def page():
    torch.manual_seed(0)
    names = {}
    for block in code_of(ROOT / "docs" / "porting.md"):
        exec(block, names)
    return names


def assert_drawn_as(starts, shares):
    assert set(starts.tolist()) == shares.keys()
    assert chi_square_p([(starts == each).sum() for each in shares], list(shares.values())) > 1e-3


def test_dreamer_gets_windows_of_one_stream_with_the_step_before_each_observation(page):
    stream = np.concatenate(EPISODES)
    is_first, is_last = np.isin(stream, (0, 100)), np.isin(stream, (5, 140))
    expected = {"reward": stream * ~is_first, "action": -stream * ~is_first, "obs": stream}
    expected |= {"is_last": is_last, "is_terminal": stream == 5}
    batch = page["dreamer_batch"](page["dreamer"], 3000, 8).to("cpu")
    starts = stream.searchsorted(batch.obs[:, 0, 0].numpy())
    window = starts[:, None] + np.arange(8)
    for name, values in expected.items():
        assert np.array_equal(batch[name].view(3000, 8), values[window]), name
    assert np.array_equal(batch.is_first, is_first[window] | (np.arange(8) == 0))
    assert_drawn_as(starts, {start: 1 for start in range(len(stream) - 7) if not is_last[start]})
    written = batch.latent != 0
    assert written.any() and torch.equal(batch.latent[written], 2 * batch.obs[written])


def test_tdmpc2_gets_an_episode_and_then_a_slice_with_time_first(page):
    obs, action, reward = (part.cpu() for part in page["tdmpc2_batch"](page["tdmpc2"], 4000, 3))
    assert (obs.shape, action.shape, reward.shape) == ((4, 4000, 1), (3, 4000, 1), (3, 4000, 1))
    assert (obs.diff(dim=0) == 1).all()
    assert torch.equal(reward, obs[1:]) and torch.equal(action, -obs[1:])
    shares = {start: 1 / len(each[:-3]) for each in EPISODES for start in each[:-3].tolist()}
    assert_drawn_as(obs[0, :, 0], shares)


def test_drqv2_gets_three_steps_under_both_discounts(page):
    obs, action, reward, discount, next_obs = (
        part.cpu()[:, 0] for part in page["drqv2_batch"](page["drqv2"], 4000)
    )
    shares = {start: 1 / len(each[:-1]) for each in EPISODES for start in each[:-1].tolist()}
    assert_drawn_as(obs, shares)
    assert torch.equal(action, -obs - 1)
    whole, factor = (obs <= 2) | ((obs >= 100) & (obs <= 137)), 0.5 * 0.99
    assert torch.equal(next_obs - obs == 3, whole)
    returns = (obs + 1) + factor * (obs + 2) + factor**2 * (obs + 3)
    torch.testing.assert_close(reward[whole], returns[whole])
    torch.testing.assert_close(discount, factor ** (next_obs - obs) * (next_obs != 5))
