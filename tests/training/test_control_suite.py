"""These tests need a renderer, and fail without one. `.ci/run` installs OSMesa."""

import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from rlbuffers.envs import control_suite, rendering
from rlbuffers.envs.rendering import Renderer, candidates
from rlbuffers.training.config.envs import opened
from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.errors import UsageError
from rlbuffers.training.evaluation import final_episodes
from tests.training.conftest import compose, finish, result_of, start

if sys.version_info >= (3, 13):  # there the extra "dev" leaves it out
    pytestmark = pytest.mark.skipif(not find_spec("dm_control"), reason="needs dm-control")

RENDERER = "osmesa" if sys.platform == "linux" else "glfw"
CARTPOLE = "env.id=dm_control/cartpole-swingup-v0"
BRIEF = ("agent=sac", "total_steps=48", "eval.every=null", "+env.kwargs.max_episode_steps=8")

# Plain dm_control under DrQ-v2's protocol. The quadruped's actions are not within -1 and 1.
REFERENCE = """
import os, sys
import numpy as np
np.in1d = np.isin
from dm_control import suite
env = suite.load("quadruped", "walk", {"random": 5})
env.reset()
frames, rewards = [env.physics.render(84, 84, 2)], []
for action in (env.action_spec().maximum, env.action_spec().minimum):
    rewards.append(env.step(action).reward + env.step(action).reward)
    frames.append(env.physics.render(84, 84, 2))
np.savez(sys.argv[1], frames=frames, rewards=rewards)
os._exit(0)
"""


@pytest.fixture(autouse=True)
def no_choice_of_renderer(monkeypatch):
    for name in ("MUJOCO_GL", "MUJOCO_EGL_DEVICE_ID", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def config_of(*overrides):
    return checked_config(resolved(compose(*overrides)))


def envs_of(*overrides, count=1):
    return opened(config_of(*overrides).env, count)


def test_pixels_are_those_of_the_published_protocol(tmp_path):
    variables = os.environ | {"MUJOCO_GL": RENDERER}
    variables.pop("PYOPENGL_PLATFORM", None)
    file = tmp_path / "reference.npz"
    subprocess.run([sys.executable, "-c", REFERENCE, file], env=variables, check=True)
    frames, rewards = np.load(file)["frames"], np.load(file)["rewards"]

    task = "env.id=dm_control/quadruped-walk-v0"
    with envs_of("env=dmc_pixels", task, f"env.renderer={RENDERER}", count=2) as envs:
        first, _ = envs.reset(seed=5)
        steps = [envs.step(np.full((2, 12), end, np.float32)) for end in (1, -1)]
    last = steps[-1][0]
    assert (last.shape, last.dtype) == ((2, 3, 84, 84, 3), np.uint8)
    assert np.array_equal(first[0], frames[[0, 0, 0]])
    assert np.array_equal(last[0], frames)
    assert not np.array_equal(last[1], frames)
    assert [step[1][0] for step in steps] == pytest.approx(rewards)


def test_a_smaller_shadow_map_keeps_the_shadows_and_0_drops_them():
    frames = {}
    for side in (None, 512, 0):
        with control_suite.make("dm_control/cheetah-run-v0", cameras=0, shadow_size=side) as env:
            frames[side], _ = env.reset(seed=0)
    changed = {side: (frames[side] != frames[None]).any(-1).mean() for side in (512, 0)}
    assert changed[512] < 0.01 < changed[0]


def test_a_repeated_action_is_rendered_once(monkeypatch):
    control_suite.make("dm_control/cartpole-swingup-v0")  # imports dm_control without a renderer
    times = []

    class Camera:
        def __init__(self, physics, *_):
            self.physics = physics

        def render(self):
            times.append(self.physics.time())
            return np.zeros((84, 84, 3), np.uint8)

    monkeypatch.setattr("dm_control.mujoco.Camera", Camera)
    monkeypatch.setattr(control_suite, "Rendered", lambda make, *_: make())
    with envs_of("env=dmc_pixels", CARTPOLE, "env.vectorization=sync") as envs:
        envs.reset(seed=0)
        for _ in range(2):
            envs.step(envs.action_space.sample())
    assert times == pytest.approx([0, 0.02, 0.04])


def test_cameras_and_the_state_are_the_parts_of_a_dict():
    options = {"cameras": ["auto", "lookatcart"], "size": [16, 24], "state": True}
    with control_suite.make("dm_control/cartpole-swingup-v0", **options) as env:
        obs, _ = env.reset(seed=3)
    shapes = {key: part.shape for key, part in obs.items()}
    assert shapes == {"camera_0": (16, 24, 3), "camera_lookatcart": (16, 24, 3), "state": (5,)}
    assert obs in env.observation_space
    assert not np.array_equal(obs["camera_0"], obs["camera_lookatcart"])
    alone, _ = control_suite.make("dm_control/cartpole-swingup-v0").reset(seed=3)
    assert np.array_equal(obs["state"], alone)


@pytest.mark.parametrize(("task", "length"), [("walker-walk", 24), ("quadruped-escape", 101)])
def test_states_are_flat_follow_the_seed_and_need_no_renderer(task, length, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "no_such_renderer")
    with envs_of("env=dmc", f"env.id=dm_control/{task}-v0", count=2) as envs:
        first, other, again = (envs.reset(seed=seed)[0] for seed in (1, 7, 1))
    assert (first.shape, first.dtype) == ((2, length), np.float32)
    assert np.array_equal(first, again)
    assert len({state.tobytes() for state in (*first, *other)}) == 4
    assert os.environ["MUJOCO_GL"] == "no_such_renderer"


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ((), 1000),
        (("env.action_repeat=3",), 334),
        (("env.action_repeat=2", "+env.kwargs.max_episode_steps=10"), 5),
    ],
)
def test_a_time_limit_truncates(overrides, steps):
    with envs_of("env=dmc", CARTPOLE, *overrides) as envs:
        envs.reset(seed=0)
        ends = [np.ravel(envs.step(np.zeros((1, 1)))[2:4]).tolist() for _ in range(steps)]
    assert ends == [[False, False]] * (steps - 1) + [[False, True]]


def test_the_final_evaluation_has_ten_episodes():
    assert final_episodes(config_of("env=dmc_pixels", "eval.final_episodes=null")) == 10


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=Pendulum-v1", "take ids such as dm_control/cheetah-run-v0"),
        ("env.id=dm_control/cheeta-run-v0", "nearest ids are dm_control/cheetah-run-v0"),
        ("env.id=dm_control/lqr-lqr_2_1-v0", "actions have no bounds"),
        ("env.kwargs.cameras=[0,5]", r"no camera 5. Its cameras are 0 \(side\), 1 \(back\)"),
        ("env.kwargs.cameras=[]", "cameras must be"),
        ("env.kwargs.size=0", "size must be"),
        ("env.kwargs.shadow_size=-1", "shadow_size must be"),
        ("env.kwargs.size=1000", r"at most \[480, 640\]"),
        ("+env.kwargs.action_repeat=4", "Give env.action_repeat"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(UsageError, match=message), envs_of("env=dmc_pixels", override):
        pass


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "shimmy", None)
    with pytest.raises(UsageError, match='the extra "dmc"'), envs_of("env=dmc_pixels"):
        pass


@pytest.mark.parametrize(
    ("setting", "variables", "device", "expected"),
    [
        ("auto", {}, 0, [("egl", None), ("osmesa", None), ("glfw", None)]),
        ("auto", {"MUJOCO_GL": "osmesa"}, 1, [("osmesa", None)]),
        ("egl", {"MUJOCO_GL": "osmesa"}, 1, [("egl", 1), ("egl", None)]),
        ("egl", {"CUDA_VISIBLE_DEVICES": "4,6"}, 1, [("egl", 6), ("egl", None)]),
        ("egl", {"MUJOCO_EGL_DEVICE_ID": "0"}, 1, [("egl", None)]),
    ],
)
def test_the_order_of_renderers(setting, variables, device, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert list(candidates(setting, device)) == expected


def test_a_renderer_that_fails_gives_way_to_the_next_and_the_cpu_is_warned_of(monkeypatch):
    monkeypatch.setattr(
        rendering, "candidates", lambda *_: (Renderer("egl", 99), Renderer("osmesa"))
    )
    monkeypatch.setattr(rendering, "_has_nvidia_gpu", lambda: True)
    with pytest.warns(RuntimeWarning, match="rendered on the CPU"):
        env = control_suite.make("dm_control/cartpole-swingup-v0", cameras=0, size=9)
    with env:
        assert env.reset(seed=0)[0].std() > 0


@pytest.mark.parametrize(
    ("import_does", "message"),
    [
        ("raise ImportError('no display')", "egl: ImportError: no display"),
        ("import os; os.abort()", r"egl: The rendering process ended \(Abort"),
        ("import time; time.sleep(60)", "egl: The rendering process gave no frame"),
    ],
    ids=["error", "crash", "hang"],
)
def test_a_machine_that_cannot_render_is_told_the_setting(
    import_does, message, run, tmp_path_factory, monkeypatch
):
    folder = tmp_path_factory.mktemp("broken")
    (folder / "OpenGL.py").write_text(import_does)
    monkeypatch.syspath_prepend(folder)
    if "sleep" in import_does:
        monkeypatch.setattr(rendering, "_TRIAL_SECONDS", 1)
    with pytest.raises(UsageError, match=f"(?s){message}.*Set env.renderer"):
        run("env=dmc_pixels", "agent=sac", "env.renderer=egl", "env.kwargs.size=7")


def test_a_rendering_process_outlasts_signals_but_not_its_owner():
    with control_suite.make("dm_control/cartpole-swingup-v0", cameras=0, size=8) as env:
        env.reset(seed=0)
        process = env._process._popen
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            process.send_signal(number)
        env.step(env.action_space.sample())
        process.stdin.close()  # as the death of its owner does
        assert process.wait(60) == 0


def test_a_run_from_pixels_trains_and_resumes_without_opengl_in_the_trainer(tmp_path, command):
    small = ("env.num_envs=2", "env.kwargs.size=12", "eval.final_episodes=1")
    pixels = ("env=dmc_pixels", CARTPOLE, *BRIEF, *small, "buffer.compress=true")
    launcher = ("-X", "importtime")
    output = finish(start(*pixels, f"hydra.run.dir={tmp_path}", launcher=launcher))
    assert "rlbuffers.envs.rendering" in output
    assert not any(name in output for name in ("OpenGL", "dm_control.suite"))

    another_machine = (f"env.renderer={RENDERER}", "env.vectorization=sync")
    code, output = command(f"resume={tmp_path}", "total_steps=56", *another_machine)
    assert code == 0 and "Resuming" in output, output
    assert result_of(tmp_path)["env_steps"] == 56


def test_a_run_from_states_is_quiet_and_can_be_filmed(tmp_path, command):
    output = finish(start("env=dmc", CARTPOLE, *BRIEF, f"hydra.run.dir={tmp_path}"))
    assert "mujoco_gl" not in output.lower() and "GLFW" not in output

    clip = tmp_path / "clip.gif"
    code, output = command(f"evaluate={tmp_path}", f"eval.video={clip}")
    assert code == 0, output
    returns = json.loads(output.splitlines()[0])["eval_returns"]
    assert returns == pytest.approx(result_of(tmp_path)["eval_returns"])
    with Image.open(clip) as image:
        assert image.size == (320, 240) and image.n_frames > 1
