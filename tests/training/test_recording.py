"""`eval.record=`: a run that takes the file gets exactly the steps that were played."""

import contextlib
import json
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rlbuffers import ReplayBuffer
from rlbuffers.training.checkpoints.run_folder import write_config
from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.datasets.provenance import require_same_task, task_of
from rlbuffers.training.errors import RunFailed, UsageError
from rlbuffers.training.policy import evaluate
from tests.training.conftest import compose
from tests.training.outside import STEPS, env
from tests.training.recorded import DIAL, held, loaded, write_steps


class Diary(gym.Env):
    """Its episodes take 1 to 5 steps, and end in either way. It notes each, with stacks of two."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (2, 2), np.uint8), joints=spaces.Box(0, 1, (2,))
    )
    action_space = spaces.Box(-1, 1, (1,))
    episodes: ClassVar = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.terminates = self.np_random.integers(1, 6), self.np_random.random() < 0.5
        self.frames, self.steps = [self.frame()] * 2, []
        return self.frames[-1], {}

    def step(self, action):
        self.frames.append(self.frame())
        ends, reward = len(self.steps) + 1 == self.length, self.np_random.integers(99) / 4
        flags = bool(ends and self.terminates), bool(ends and not self.terminates)
        obs, next_obs = (
            {key: [frame[key].tolist() for frame in frames] for key in self.frames[0]}
            for frames in (self.frames[-3:-1], self.frames[-2:])
        )
        self.steps.append([obs, action.tolist(), reward, next_obs, *flags])
        if ends:
            self.episodes.append(self.steps)
        return self.frames[-1], reward, *flags, {}

    def frame(self):
        image = self.np_random.integers(256, size=(2, 2), dtype=np.uint8)
        return {"image": image, "joints": self.np_random.random(2, np.float32)}


gym.register("Diary-v0", Diary)
DIARY = [f"env.id={__name__}:Diary-v0", "agent=sac", "env.frame_stack=2", "network.hidden=[8]"]
SIMULATOR = ["env=tensors", "env.id=tests.training.simulators:Counting-v1", "env.num_envs=2"]


def recorded(folder, settings, name, *overrides):
    """Saves an untrained run, and returns the result of recording it."""
    with loaded(folder, *settings, "capture=false") as run:
        write_config(folder, compose(*settings))
        run.save()
    Diary.episodes.clear()
    record = f"eval.record={folder / name}"
    return evaluate(compose(*settings, "capture=false", record, *overrides), folder)


def episodes_in(buffer):
    def row(value, i):
        is_nest = isinstance(value, dict)
        return {key: row(value[key], i) for key in value} if is_nest else value[i].tolist()

    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    return [
        [[row(episode[name], i) for name in names] for i in range(len(episode))]
        for episode in buffer.episodes()
    ]


def steps_in(file):
    steps = held(ReplayBuffer.load(file, "cpu"))
    obs, next_obs = (
        (each["count"] if isinstance(each, dict) else each)[:, 0]
        for each in (steps.obs, steps.next_obs)
    )
    columns = obs, steps.reward, next_obs, steps.terminated, steps.truncated
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.filterwarnings("error:.*(prefill|demonstrations)=")
@pytest.mark.parametrize("name", ["played.rlbuffer", "played.npz", "new/played.HDF5"])
def test_prefill_and_demonstrations_get_exactly_the_scored_episodes(tmp_path, name):
    result = recorded(tmp_path, DIARY, name, "eval.final_episodes=11", "eval.num_envs=3")
    played, file = list(Diary.episodes), tmp_path / name
    assert len(played) > 11  # an environment plays on until the last is done
    with loaded(tmp_path, *DIARY, f"prefill={file}", f"demonstrations={file}") as run:
        buffers = run.buffer, run.learner.demonstrations.buffer
        prefilled, shown = (sorted(episodes_in(each), key=played.index) for each in buffers)
    assert prefilled == shown
    assert [sum(step[2] for step in episode) for episode in shown] == result["eval_returns"]
    assert {tuple(episode[-1][4:]) for episode in shown} == {(True, False), (False, True)}
    assert result["recorded_steps"] == sum(map(len, shown))


@pytest.mark.parametrize("name", ["played.rlbuffer", "played.npz", "played.h5"])
def test_a_record_is_refused_by_another_task_with_the_same_spaces(tmp_path, name):
    pendulum = ["experiment=pendulum_sac", "+env.kwargs.max_episode_steps=3"]
    recorded(tmp_path, [*pendulum, "env.clip_rewards=true"], name)
    with loaded(tmp_path, pendulum[0], f"prefill={tmp_path / name}") as run:
        assert len(run.buffer) == 6
    for setting in ("prefill", "demonstrations"):
        with (
            pytest.raises(UsageError, match=r"another task: env.kwargs.g is absent there, and 2"),
            loaded(tmp_path, *pendulum, "+env.kwargs.g=2", f"{setting}={tmp_path / name}"),
        ):
            pass


@pytest.mark.parametrize(
    ("experiment", "there", "here", "is_the_same"),
    [
        ("pong_dqn", "env.kwargs.num_threads=1", "seed=1", True),
        ("pong_dqn", "seed=1", "env.action_repeat=4", True),
        ("pong_dqn", "seed=1", "env.action_repeat=1", False),
        ("pendulum_sac", "env.action_repeat=1", "seed=1", True),
        ("pendulum_sac", "seed=1", "env.action_repeat=4", False),
    ],
)
def test_a_task_may_be_spelled_in_another_way(experiment, there, here, is_the_same):
    there, here = (compose(f"experiment={experiment}", override) for override in (there, here))
    with contextlib.nullcontext() if is_the_same else pytest.raises(ValueError, match="repeat"):
        require_same_task(task_of(there), checked_config(resolved(here)).env, "")


@pytest.mark.parametrize("edit", [lambda array: array[:4], lambda array: np.r_[array, array]])
def test_a_record_that_was_cut_or_joined_is_told_the_remedy(tmp_path, edit):
    pendulum = ["experiment=pendulum_sac", "+env.kwargs.max_episode_steps=3"]
    recorded(tmp_path, pendulum, "played.npz")
    with np.load(tmp_path / "played.npz") as arrays:
        np.savez(tmp_path / "edited.npz", **{name: edit(arrays[name]) for name in arrays})
    with (
        pytest.raises(UsageError, match=r"rlbuffers_task, .* is damaged.* leave it out"),
        loaded(tmp_path, *pendulum, f"prefill={tmp_path / 'edited.npz'}"),
    ):
        pass


def test_a_record_plays_once_and_from_starts_that_no_evaluation_has(tmp_path):
    """A run that learns from it may have this one's seed and length, and so its evaluation."""
    recorded(tmp_path, DIARY, "played.npz", "eval.num_envs=1")
    assert len(Diary.episodes) == 2
    evaluate(compose(*DIARY, "eval.num_envs=1"), tmp_path)
    starts = {str(episode[0][0]) for episode in Diary.episodes}
    assert len(starts) == len(Diary.episodes) == 4


@pytest.mark.parametrize(
    ("settings", "reward"),
    [
        ([STEPS, "env.wrappers=[{_target_:tests.training.outside.Bonus}]"], 102),
        ([env("Clipped")], 1),
        ([STEPS, "env.clip_rewards=true"], 2),  # a run that clips does so when it loads them
    ],
)
def test_the_rewards_are_those_of_training_and_the_score_is_the_tasks(tmp_path, settings, reward):
    result = recorded(tmp_path, settings, "played.rlbuffer")
    assert (result["eval_returns"], result["recorded_returns"]) == ([10, 10], [5 * reward] * 2)
    assert {step[1] for step in steps_in(tmp_path / "played.rlbuffer")} == {reward}


def test_the_kwargs_of_evaluations_change_only_the_score(tmp_path):
    result = recorded(tmp_path, [STEPS, "+eval.env.kwargs.length=3"], "played.rlbuffer")
    assert (result["eval_returns"], result["recorded_returns"]) == ([6, 6], [10, 10])


def test_a_lost_life_is_terminal_where_training_has_it_so(tmp_path):
    recorded(tmp_path, [env("Lives"), "env.life_loss=true"], "played.rlbuffer")
    episode = [(t, 2, t + 1, t in (1, 3, 4), False) for t in range(5)]
    assert steps_in(tmp_path / "played.rlbuffer") == 2 * episode


@pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")
def test_an_episode_that_is_cut_off_ends_truncated(tmp_path):
    options = ["eval.max_episode_steps=3", "eval.final_episodes=3", "eval.num_envs=2"]
    recorded(tmp_path, [STEPS], "played.rlbuffer", *options)
    episode = [(t, 2, t + 1, False, t == 2) for t in range(3)]
    assert steps_in(tmp_path / "played.rlbuffer") == 3 * episode


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
def test_a_simulators_final_observations_are_kept_in_every_mode(tmp_path, mode):
    settings = [*SIMULATOR, "agent=td3", f"+env.kwargs.mode={mode}"]
    recorded(tmp_path, settings, "played.rlbuffer", "eval.final_episodes=5", "eval.num_envs=2")
    episode = [(t, 2, t + 1, False, t == 2) for t in range(3)]
    assert steps_in(tmp_path / "played.rlbuffer") == 5 * episode


def test_steps_that_only_reset_are_left_out(tmp_path):
    options = ["eval.final_episodes=6", "eval.num_envs=2"]
    result = recorded(tmp_path, ["env.vectorization=native"], "played.rlbuffer", *options)
    episodes = list(ReplayBuffer.load(tmp_path / "played.rlbuffer", "cpu").episodes())
    assert sorted(map(len, episodes)) == sorted(result["recorded_returns"])  # as in CartPole
    assert all(each.terminated[-1] and each.reward.all() for each in episodes)


def test_many_short_episodes_all_fit(tmp_path):
    options = ["eval.final_episodes=300", "eval.num_envs=1"]
    recorded(tmp_path, [STEPS, "+env.kwargs.length=1"], "played.rlbuffer", *options)
    assert len(steps_in(tmp_path / "played.rlbuffer")) == 300


def with_a_slash(env):
    space = spaces.Dict({"arm/joints": env.observation_space})
    return gym.wrappers.TransformObservation(env, lambda obs: {"arm/joints": obs}, space)


@pytest.mark.parametrize(
    ("settings", "what"),
    [
        (["env.id=Blackjack-v1"], "the tuples"),
        ([STEPS, f"env.wrappers=[{{_target_:{__name__}.with_a_slash}}]"], "the key 'arm/joints'"),
    ],
)
def test_tuples_and_keys_with_a_slash_need_a_snapshot(tmp_path, settings, what):
    with pytest.raises(UsageError, match=rf"cannot hold {what}.*\.rlbuffer"):
        recorded(tmp_path, settings, "played.npz")
    steps = recorded(tmp_path, settings, "played.rlbuffer")["recorded_steps"]
    with loaded(tmp_path, *settings, f"prefill={tmp_path}/played.rlbuffer") as run:
        assert len(run.buffer) == steps > 1


def test_a_step_that_no_run_would_take_leaves_no_file(tmp_path):
    options = ["eval.final_episodes=12", "eval.num_envs=2"]
    with pytest.raises(RunFailed, match=r"Nothing was saved to eval.record.*speed"):
        recorded(tmp_path, [env("Exploding")], "played.npz", *options)
    assert not list(tmp_path.glob("*played*"))


def test_a_record_never_overwrites_a_file(tmp_path):
    before = (file := write_steps(tmp_path / "data.npz")).read_bytes()
    with pytest.raises(UsageError, match=r"data\.npz exists already"):
        recorded(tmp_path, [DIAL, "agent=td3"], "other/../data.npz")
    assert file.read_bytes() == before


def test_the_command_records_only_when_it_evaluates_and_only_to_a_file(command, tmp_path):
    code, output = command(STEPS, "eval.record=played.npz")
    assert (code, "Use it with evaluate=RUN" in output) == (2, True)
    command(STEPS, "total_steps=4")
    for name, message in (("a.gif", "must end in .rlbuffer"), ("config.yaml/a.npz", "is no place")):
        code, output = command(f"evaluate={tmp_path}", f"eval.record={tmp_path / name}")
        assert (code, message in output) == (2, True)
    code, output = command(f"evaluate={tmp_path}", f"eval.record={tmp_path}/played.npz")
    assert json.loads(output.splitlines()[0])["recorded_steps"] == 10
    assert "Record  10 steps saved, with a mean return of 10" in output
    with np.load(tmp_path / "played.npz") as file:
        assert file["next_observations"][:, 0].tolist() == 2 * [1, 2, 3, 4, 5]
