"""Datasets as people save them."""

import warnings

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from rlbuffers import Field, ReplayBuffer
from rlbuffers.training.checkpoints.prefill import prefill
from rlbuffers.training.errors import UsageError
from rlbuffers.training.ranks import Ranks
from tests.replay.support.helpers import transitions

OBS = spaces.Box(-np.inf, np.inf, (1,))
TORQUE = spaces.Box(-2, 2, (1,))

# Three episodes: one that terminates, one that is cut off, and one that terminates at once.
D4RL = {
    "observations": np.array([[0.0], [1], [2], [10], [11], [20]]),
    "actions": np.array([[-2.0], [2], [0], [1], [1], [0]]),
    "rewards": np.arange(6.0),
    "next_observations": np.array([[1.0], [2], [3], [11], [12], [21]]),
    "terminals": np.array([0, 0, 1, 0, 0, 1]),
    "timeouts": np.array([0, 0, 0, 0, 1, 0]),
}
DONES = np.array([0, 0, 1, 0, 1, 1])


def filled(source, action=TORQUE, obs=OBS, ranks=(0, 1)):
    fields = {"obs": Field(obs.shape, obs.dtype), "action": Field(action.shape, action.dtype)}
    buffer = ReplayBuffer(4000, fields, device="cpu")
    prefill(buffer, str(source), Ranks(*ranks), False, (obs, action))
    return transitions(buffer)


def written(path, arrays=D4RL, **changes):
    arrays = {name: array for name, array in (arrays | changes).items() if array is not None}
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def renamed(**names):
    return {names.get(name, name): array for name, array in D4RL.items()}


@pytest.mark.parametrize("file", ["d.npz", "d.h5"])
@pytest.mark.parametrize("name", ["next_obs", "Next_Observations"])
def test_unordered_steps_keep_their_own_next_observations(tmp_path, file, name):
    obs, zeros = np.random.default_rng(0).permutation(999)[:, None], np.zeros((999, 1))
    arrays = dict.fromkeys(D4RL, zeros) | {"observations": obs, "next_observations": None}
    held = filled(written(tmp_path / file, arrays, **{name: obs + 0.5}))
    assert (held.obs, held.next_obs) == (obs.tolist(), (obs + 0.5).tolist())


@pytest.mark.parametrize(
    "arrays",
    [
        D4RL | {"timeouts": None},
        D4RL | {"terminals": None, "dones": DONES},
        D4RL | {"timeouts": None, "dones": DONES},
        D4RL | {"timeouts": None, "episode_terminals": DONES[:, None].astype(np.float32)},
        renamed(terminals="terminations", timeouts="truncations"),
        renamed(observations="state", next_observations="nextState", actions="act"),
        {name.upper(): array for name, array in D4RL.items()},
    ],
    ids=["no timeouts", "dones, timeouts", "dones, terminals", "d3rlpy", "minari", "short", "caps"],
)
def test_other_names_give_the_same_steps(tmp_path, arrays):
    with warnings.catch_warnings(action="error", category=UserWarning):
        held = filled(written(tmp_path / "d.npz", arrays))
    assert held == filled(written(tmp_path / "d4rl.npz"))
    assert (held.terminated, held.truncated) == ([0, 0, 1, 0, 0, 1], [0, 0, 0, 0, 1, 0])


def test_dones_alone_are_terminations_unless_they_show_a_time_limit(tmp_path):
    arrays = D4RL | {"terminals": None, "timeouts": None}
    with pytest.warns(UserWarning, match="dones .* taken as terminations"):
        held = filled(
            written(tmp_path / "d.npz", arrays, dones=D4RL["terminals"] * [1, 1, 1, 1, 1, 0])
        )
    assert held.terminated == [0, 0, 1, 0, 0, 0]
    with pytest.raises(UsageError, match=r"dones .* 3 episodes end after 2 steps.*timeouts"):
        filled(written(tmp_path / "d.npz", arrays, dones=np.arange(6) % 2))


def test_arrays_that_are_not_used_are_named(tmp_path):
    with pytest.warns(UserWarning, match=r"d\.h5.* not used: infos, states"):
        filled(written(tmp_path / "d.h5", **{"infos/qpos": DONES, "states": DONES}))


def changed(name, row, value):
    array = D4RL[name].astype(float)
    array[row] = value
    return {name: array}


@pytest.mark.parametrize("file", ["d.npz", "d.h5"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (changed("actions", 3, 100), r"actions holds 100.0 in row 3, .* -2.0 to 2.0"),
        (changed("actions", 1, -100), "actions holds -100.0 in row 1"),
        (changed("actions", 2, np.nan), "actions holds nan in row 2"),
        (changed("observations", 4, np.nan), "observations holds nan in row 4"),
        (changed("next_observations", 0, np.inf), "next_observations holds inf in row 0"),
        (changed("rewards", 5, np.nan) | {"next_observations": None}, "rewards holds nan in row 5"),
        (changed("timeouts", 1, 2), "timeouts holds 2.0 in row 1"),
        ({"timeouts": DONES[:5]}, r"timeouts has shape \(5,\)"),
        ({"timeouts": None, "next_observations": None}, "It lacks timeouts"),
        ({"terminals": None}, "It lacks terminals"),
        ({"next_observations": None, "s_next": D4RL["observations"]}, "s_next may be"),
    ],
)
def test_a_file_is_refused_with_its_array_and_row(tmp_path, file, changes, message):
    with pytest.raises(UsageError, match=f"{file}: {message}"):
        filled(written(tmp_path / file, **changes))


@pytest.mark.parametrize("bad", [0, 4, 1.5])
def test_an_action_id_must_be_one_of_the_spaces(tmp_path, bad):
    path = written(tmp_path / "d.npz", actions=np.array([1, 2, 3, bad, 1, 1.0]))
    with pytest.raises(
        UsageError, match=rf"holds {float(bad)} in row 3.* whole numbers from 1 to 3"
    ):
        filled(path, spaces.Discrete(3, start=1))


def test_observations_may_leave_their_box_and_actions_be_rounded(tmp_path):
    path = written(tmp_path / "d.npz", **changed("actions", 0, 2.001))
    assert len(filled(path, obs=spaces.Box(0, 1, (1,))).obs) == 6


def test_a_snapshot_is_held_against_the_spaces(tmp_path):
    arrays = D4RL | changed("actions", 3, 100)
    ReplayBuffer.from_transitions(*arrays.values(), device="cpu", n_step=3).save(tmp_path / "b")
    with pytest.raises(UsageError, match=r"b: action holds 100.0 in row 3"):
        filled(tmp_path / "b")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_rank_refuses_a_minari_dataset_with_its_episode(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    steps = {"rewards": np.zeros(2), "terminations": [False, True], "truncations": [False] * 2}
    episodes = [
        EpisodeBuffer(observations=np.zeros((3, 1)), actions=np.array([[0], [torque]]), **steps)
        for torque in (1.0, 100.0)
    ]
    minari.create_dataset_from_buffers(
        "test/strong-v0", episodes, observation_space=OBS, action_space=TORQUE
    )
    with pytest.raises(UsageError, match=r"strong-v0: episode 1: actions holds 100.0 in row 1"):
        filled("test/strong-v0", ranks=(0, 2))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("file", "stride"), [("d.npz", 17), ("d.h5", 97)])
def test_a_damaged_file_is_refused_by_name(tmp_path, file, stride):
    whole, refused = written(path := tmp_path / file).read_bytes(), 0
    for place in range(0, min(len(whole), 2000), stride):
        path.write_bytes(whole[:place] + b"\xff" * 4 + whole[place + 4 :])
        try:
            filled(path)
        except ValueError as error:
            assert file in str(error)
            refused += 1
    assert refused
