"""The queues, the search from a rank to its ring, and the episode rule."""

import json
import struct

import numpy as np
import pytest
import torch

from rlbuffers import Prioritized, ReplayBuffer
from rlbuffers.replay.write.outcome import episode_rule
from tests.replay.conftest import build, storage_options
from tests.replay.support.helpers import assert_same_batch, transitions

RING = 8

# How many steps each ring gets. With 7 or more it is full, and with more it has wrapped.
FILLS = {
    "one": [20],
    "even": [9] * 40,
    "nearly even": [3 + env * 7 % 3 for env in range(40)],
    "rising": [env // 3 for env in range(40)],
    "empty at both ends": [0] * 15 + [12, 1, 0, 0, 5] + [0] * 20,
    "two far apart": [11] + [0] * 38 + [2],
}


def filled(storage, fills, **options):
    """Step t of ring e has the action 100 * e + t. Rings take their steps in a shuffled order."""
    buffer = build(storage, RING * len(fills), num_envs=len(fills), **options)
    random = np.random.default_rng(0)
    for t in range(max(fills)):
        stepping = random.permutation(np.flatnonzero(np.array(fills) > t))
        for envs in np.array_split(stepping, 2):
            obs, zeros = 100 * envs + t, np.zeros(len(envs))
            buffer.add(obs, obs, zeros, obs + 1, zeros, zeros, env_ids=envs)
    return buffer


def held(fills):
    """A ring of 8 rows holds its last 7 steps."""
    return [100 * env + t for env, n in enumerate(fills) for t in range(max(n - 7, 0), n)]


def splitmix64(seed, number):
    z = (seed + number * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)


@pytest.mark.parametrize("fills", FILLS.values(), ids=FILLS)
def test_a_uniform_draw_is_the_transition_of_a_random_rank(storage, fills):
    buffer, by_rank = filled(storage, fills), held(fills)
    assert transitions(buffer).action == by_rank
    seed, size = int(buffer._storage.read_state()["seed"]), 8 * len(by_rank)
    ranks = [(splitmix64(seed, number) >> 1) % len(by_rank) for number in range(size)]
    assert buffer.sample(size).action.tolist() == [by_rank[rank] for rank in ranks]


@pytest.mark.parametrize("fills", FILLS.values(), ids=FILLS)
@pytest.mark.parametrize("chunk_rows", [3, 1000])
def test_a_snapshot_of_many_rings_goes_on_like_the_original(
    fills, chunk_rows, monkeypatch, tmp_path
):
    monkeypatch.setattr("rlbuffers.replay.snapshot.contents.CHUNK_BYTES", 16 * chunk_rows)
    monkeypatch.setattr("rlbuffers.replay.snapshot.contents._REBUILT_ROWS", chunk_rows)
    monkeypatch.setattr("rlbuffers.replay.layout.index._CHUNK", chunk_rows)
    original = filled("host", fills)
    original.save(tmp_path / "saved")
    restored = filled("host", [10] * len(fills))
    restored.restore(tmp_path / "saved")
    assert transitions(restored).action == held(fills)
    ones = np.ones(len(fills))
    for _ in range(5):
        assert restored.stats() == original.stats()
        batches = [buffer.sample(200) for buffer in (restored, original)]
        for batch in batches:  # `restored` gives none of its earlier keys again
            batch.key.remainder_(original.capacity)
        assert_same_batch(*batches)
        for buffer in (original, restored):
            buffer.add(ones, ones, ones, ones, ones, ones)


@pytest.mark.parametrize("sampler", [lambda: None, Prioritized], ids=["uniform", "prioritized"])
def test_rings_that_are_partly_filled_move_between_storages(storage, sampler, tmp_path):
    on_host = filled("host", FILLS["rising"], sampler=sampler())
    on_host.save(tmp_path / "saved")
    with storage_options(storage) as placed:
        loaded = ReplayBuffer.load(tmp_path / "saved", **placed)
    assert torch.equal(loaded.state_dict()["snapshot"], on_host.state_dict()["snapshot"])
    assert_same_batch(loaded.sample(64), on_host.sample(64))


def test_a_snapshot_has_the_list_of_live_rows_that_earlier_releases_draw_from():
    data = filled("host", [9, 0, 2]).state_dict()["snapshot"].numpy().tobytes()
    (header_bytes,) = struct.unpack_from("<I", data, 12)
    header = json.loads(data[16 : 16 + header_bytes])
    assert header["fields"]["dict"][0][1]["field"] == {
        "shape": [],
        "dtype": "float32",
        "store": "float32",
        "overflow": "raise",
        "stack": 1,
        "stack_axis": 0,
    }
    words = np.frombuffer(data, "<i8", 30, offset=24 + header_bytes).tolist()
    rings, totals, listed = words[:9], words[9:12], words[21:]  # between: the state, and 3 rows
    assert (rings, totals) == ([10, 9, 0, 0, 0, 0, 3, 2, 0], [11, 2, 0])
    # The first ring has written rows 0 to 7, 0 and 1. Row 2 has only the oldest obs.
    assert listed == [3, 4, 5, 6, 7, 0, 1, 17, 18]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        # open_steps, is_kept, continues, ends, with a stack of 4:
        # closes, breaks, age, new_rows, open_steps
        pytest.param((0, 1, 0, 0), (0, 0, 0, 5, 1), id="first step"),
        pytest.param((0, 1, 1, 0), (0, 0, 0, 5, 1), id="first, from the last final obs"),
        pytest.param((3, 1, 1, 0), (0, 0, 3, 1, 4), id="later step"),
        pytest.param((3, 1, 0, 0), (1, 1, 0, 5, 1), id="break"),
        pytest.param((3, 1, 1, 1), (0, 0, 3, 1, 0), id="end"),
        pytest.param((3, 1, 0, 1), (1, 1, 0, 5, 0), id="break and end"),
        pytest.param((0, 0, 0, 1), (0, 0, 0, 0, 0), id="filler, whatever its flags"),
        pytest.param((3, 0, 1, 0), (1, 0, 0, 0, 0), id="dropped"),
    ],
)
def test_the_episode_rule(step, expected):
    assert episode_rule(*step, stack=4) == expected
