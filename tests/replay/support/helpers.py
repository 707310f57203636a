from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree


def play(buffer, rewards, end=None, start=0):
    """One episode of scalar observations that count up from `start`. The action is the obs."""
    for t, reward in enumerate(rewards):
        last = t == len(rewards) - 1
        obs = start + t
        flags = (last and end == "terminated", last and end == "truncated")
        buffer.add(obs, obs, reward, obs + 1, *flags)


def as_lists(batch):
    return SimpleNamespace(**pytree.tree_map(lambda tensor: tensor.tolist(), dict(batch)))


def transitions(buffer):
    """Everything in the buffer as plain lists, each ring oldest first."""
    return as_lists(buffer.get(buffer.keys()))


def assert_same_batch(first, second, rounded=()):
    assert list(first) == list(second)
    for name in first:
        exact = {} if name in rounded else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(first[name], second[name], check_device=False, **exact)


def chi_square_p(counts, shares):
    """Pearson's test. Where SciPy is installed, every process that imports Lightning loads it."""
    counts, shares = (torch.as_tensor(x, dtype=torch.float64) for x in (counts, shares))
    expected = shares / shares.sum() * counts.sum()
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(statistic.new_tensor(len(counts) - 1) / 2, statistic / 2).item()
