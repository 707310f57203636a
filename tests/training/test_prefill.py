"""Datasets as people save them."""

import dataclasses
import warnings

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from rlbuffers import ReplayBuffer
from rlbuffers.envs.spaces import fields_of
from rlbuffers.training.checkpoints.run_folder import write_config
from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.datasets.prefill import prefill
from rlbuffers.training.errors import UsageError
from rlbuffers.training.ranks import Ranks
from tests.replay.support.helpers import transitions
from tests.training.conftest import compose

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
CARTPOLE = checked_config(resolved(compose())).env
DONES = np.array([0, 0, 1, 0, 1, 1])


def task(name):
    return dataclasses.replace(CARTPOLE, id=name)


def prefilled(source, action=TORQUE, obs=OBS, ranks=(0, 1), env=None):
    fields = {"obs": fields_of(obs, "obs"), "action": fields_of(action, "action")}
    buffer = ReplayBuffer(4000, fields, device="cpu")
    prefill(buffer, str(source), Ranks(*ranks), (obs, action), env or task("Unknown-v0"))
    return buffer


def filled(*arguments, **options):
    return transitions(prefilled(*arguments, **options))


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
        filled(written(tmp_path / "d.npz", walk([2, 2, 2], dones=[0, 1, 2])))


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


@pytest.mark.parametrize("first", [{}, {"is_first": np.roll(DONES, 1)}])
def test_rlds_and_dreamer_files_are_refused(tmp_path, first):
    arrays = renamed(terminals="is_terminal") | {"timeouts": None, "next_observations": None}
    with pytest.raises(UsageError, match=r"is_last, is_terminal, as RLDS and Dreamer.*\[1:\]"):
        filled(written(tmp_path / "d.npz", arrays, is_last=DONES, **first))
    with pytest.warns(UserWarning, match="not used"):
        assert len(filled(written(tmp_path / "d.npz", is_last=DONES, **first)).obs) == 6


def collected(name, mode, envs=1, steps=1000):
    """What a loop over a vector environment saves if it does not heed the resets."""
    vector = gym.make_vec(name, envs, "sync", {"autoreset_mode": mode}, max_episode_steps=200)
    vector.action_space.seed(0)
    obs, rows = vector.reset(seed=0)[0], []
    for _ in range(steps):
        next_obs, reward, *ends, _ = vector.step(action := vector.action_space.sample())
        rows.append((obs, action, reward, next_obs, *ends))
        obs = next_obs
    arrays = dict(zip(D4RL, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    return arrays, (vector.single_action_space, vector.single_observation_space)


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(
    ("name", "mode", "scale", "message"),
    [
        ("CartPole-v1", "NextStep", 1, "only resets"),
        ("Pendulum-v1", "NextStep", 1, "only resets"),
        ("Pendulum-v1", "NextStep", 0, "only resets"),
        ("Pendulum-v1", "SameStep", 1, "first observation of the next episode"),
        ("Acrobot-v1", "SameStep", 1, "first observation of the next episode"),
    ],
)
def test_resets_are_not_stored_as_steps(tmp_path, name, mode, scale, message, envs):
    arrays, env_spaces = collected(name, mode, envs)
    arrays["rewards"] *= scale
    with pytest.raises(UsageError, match=message):
        filled(written(tmp_path / "d.npz", arrays), *env_spaces)
    with pytest.raises(ValueError, match=message):
        ReplayBuffer.from_transitions(*arrays.values(), device="cpu")


@pytest.mark.parametrize("scale", [0, 1])
def test_pieces_and_terminations_are_not_taken_for_resets(tmp_path, scale):
    pieces = collected("Pendulum-v1", "SameStep", steps=199)
    pieces[0]["timeouts"] = np.arange(199) % 20 == 19
    for arrays, env_spaces in (pieces, collected("CartPole-v1", "SameStep", steps=199)):
        arrays["rewards"] *= scale
        assert len(filled(written(tmp_path / "d.npz", arrays), *env_spaces).obs) == 199
        assert len(ReplayBuffer.from_transitions(*arrays.values(), device="cpu")) == 199


def walk(lengths, order=slice(None), **flags):
    """Episodes that count up, with each flag of `flags` at the ends of the episodes it lists."""
    obs = np.concatenate([1000.0 * n + np.arange(1, steps + 1) for n, steps in enumerate(lengths)])
    arrays = {"observations": obs[:, None], "next_observations": obs[:, None] + 1}
    arrays |= {"actions": np.ones((len(obs), 1)), "rewards": np.ones(len(obs))}
    for name, episodes in flags.items():
        arrays[name] = np.isin(np.arange(len(obs)), np.cumsum(lengths)[episodes] - 1)
    return {name: array[order] for name, array in arrays.items()}


SHUFFLED = np.random.default_rng(0).permutation(30)


@pytest.mark.parametrize("order", [slice(None), SHUFFLED], ids=["in order", "shuffled"])
@pytest.mark.parametrize("name", ["obs_tp1", "obs_", "s2", "after/x"])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_next_observations_under_any_name_are_not_ignored(tmp_path, order, name, shape):
    arrays = walk([10, 20], order, terminals=[0], timeouts=[1])
    for part in ("observations", "next_observations"):
        arrays[part] = arrays[part].repeat(2, 1) if shape else arrays[part][:, 0]
    arrays[name] = arrays.pop("next_observations")
    with pytest.raises(UsageError, match=f"{name} may be the next observations"):
        filled(written(tmp_path / "d.npz", arrays), obs=spaces.Box(0, 1, shape))


@pytest.mark.parametrize("file", ["d.npz", "d.h5"])
def test_other_arrays_of_the_observations_shape_do_no_harm(tmp_path, file):
    arrays = walk([10, 20], terminals=[0], timeouts=[1])
    arrays["infos/qpos"], arrays["goals"] = arrays.pop("next_observations"), -arrays["observations"]
    with pytest.warns(UserWarning, match="not used: goals, infos"):
        assert len(filled(written(tmp_path / file, arrays)).obs) == 29


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (walk([10, 4, 10], terminals=[0, 1, 2]), "terminals .* 2 episodes end after 10 steps"),
        (walk([200, 4], dones=[0, 1]), "dones .* 200 steps, and the time limit is 200"),
        (walk([10, 20], SHUFFLED, dones=[0, 1]), "dones .* not in time order"),
    ],
)
def test_ends_that_may_be_time_limits_need_timeouts(tmp_path, arrays, message):
    env = task("Pendulum-v1")
    with pytest.raises(UsageError, match=f"{message}.*timeouts"):
        filled(written(tmp_path / "d.npz", arrays), env=env)
    stated = written(tmp_path / "d.npz", arrays, timeouts=0 * arrays["rewards"])
    assert sum(filled(stated, env=env).terminated) >= 2


@pytest.mark.parametrize("order", [slice(None), SHUFFLED], ids=["in order", "shuffled"])
def test_terminals_that_spare_a_time_limit_are_terminations(tmp_path, order):
    path = written(tmp_path / "d.npz", walk([10, 10, 10], order, terminals=[1, 2]))
    assert sum(filled(path).terminated) == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_must_be_of_the_task(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("MountainCarContinuous-v0")
    steps = {"rewards": np.zeros(1), "terminations": [True], "truncations": [False]}
    episode = EpisodeBuffer(observations=np.zeros((2, 2)), actions=np.zeros((1, 1)), **steps)
    minari.create_dataset_from_buffers("test/car-v0", [episode], env=env)
    source = ("test/car-v0", env.action_space, env.observation_space)
    assert len(prefilled(*source, env=task("module:MountainCarContinuous-v7"))) == 1
    with pytest.raises(UsageError, match=r"env.id is MountainCarContinuous-v0 there, and Boat-v0"):
        prefilled(*source, env=task("Boat-v0"))


@pytest.mark.parametrize(
    ("there", "here", "message"),
    [
        ("env.id=Boat-v1", "env.id=Car-v1", "env.id is Boat-v1 there, and Car-v1 here"),
        ("env.action_repeat=2", "env.action_repeat=4", "env.action_repeat is 2 there, and 4 here"),
        ("+env.kwargs.g=2", "seed=1", "env.kwargs.g is 2 there, and absent here"),
        ("env.clip_rewards=true", "seed=1", "env.clip_rewards is true there, and false here"),
        ("seed=1", "env.clip_rewards=true", None),
        ("env.id=Boat-v4", "env.id=Boat-v5", None),
        ("env=atari", "env=atari env.num_envs=2", None),
    ],
)
def test_another_runs_buffer_must_be_of_the_task(tmp_path, there, here, message):
    write_config(tmp_path, compose(there))
    (path := tmp_path / "checkpoints/step_1/buffer_0.rlbuffer").parent.mkdir(parents=True)
    ReplayBuffer.from_transitions(*D4RL.values(), device="cpu").save(path)
    env = checked_config(resolved(compose(*here.split()))).env
    if message:
        with pytest.raises(UsageError, match=message):
            filled(path, env=env)
    else:
        assert len(filled(path, env=env).obs) == 6


def test_rows_that_were_never_filled_are_refused(tmp_path):
    arrays = {name: np.concatenate([array, 0 * array]) for name, array in D4RL.items()}
    with pytest.raises(UsageError, match=r"last 6 rows .* \[:6\]"):
        filled(written(tmp_path / "d.npz", arrays))
    for name in ("observations", "next_observations"):  # an agent may well stay in state 0
        arrays[name] = arrays[name][:, 0].astype(int)
    assert len(filled(written(tmp_path / "d.npz", arrays), obs=spaces.Discrete(22)).obs) == 12


@pytest.mark.parametrize("file", ["d.npz", "d.h5"])
def test_axes_of_length_one_and_keys_are_read(tmp_path, file):
    path, plain = tmp_path / file, filled(written(tmp_path / "plain.npz"))
    assert filled(written(path, {name: array[:, None] for name, array in D4RL.items()})) == plain
    assert filled(written(path, actions=D4RL["actions"][:, 0])) == plain
    with pytest.raises(UsageError, match=r"actions holds 9.0 in row 0"):
        filled(written(path, actions=np.full(6, 9.0)))
    keyed = renamed(observations="observations/x", next_observations="next_observations/x")
    buffer = prefilled(written(path, keyed), obs=spaces.Dict(x=OBS))
    assert buffer.get(buffer.keys()).next_obs["x"].tolist() == plain.next_obs


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (D4RL | {"observations": np.ones((7, 1))}, r"observations has shape \(7, 1\).*\[:-1\]"),
        ({k: v.reshape(2, 3, -1) for k, v in D4RL.items()}, "rewards has shape.*episode after"),
        ({f"data/demo_0/{k}": v for k, v in D4RL.items()}, "data/demo_0/actions.*episode after"),
        (renamed(observations="observations/x"), "observations has the parts x, but .* one array"),
    ],
)
def test_another_layout_is_refused_with_the_way_on(tmp_path, arrays, message):
    with pytest.raises(UsageError, match=message):
        filled(written(tmp_path / "d.h5", arrays))
