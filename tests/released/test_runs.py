"""The run folders and Lightning checkpoints of every release resume."""

import json
import shutil

import pytest
import torch
from lightning.pytorch.loggers import Logger

from rlbuffers.training import load_policy
from tests.released import observe
from tests.released.conftest import assert_holds, stored
from tests.released.user_code import fit, train_py

pytestmark = pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")

ROUNDING = 1e-4


def adam_steps(run):
    """The most steps that an optimiser in the newest checkpoint has taken."""

    def walk(node):
        if isinstance(node, dict) and "exp_avg" in node:
            yield int(node["step"])
        elif isinstance(node, dict | list | tuple):
            for part in node.values() if isinstance(node, dict) else node:
                yield from walk(part)

    newest = max((run / "checkpoints").glob("step_*"))
    return max(walk(torch.load(newest / "agent.ckpt", weights_only=True)))


def steps_in(buffer):
    """The next step may lengthen an n-step return, so this has only what it cannot change."""
    batch = buffer.get(buffer.keys())
    return set(map(tuple, observe.as_rows(batch.obs, batch.action)))


@pytest.fixture
def run(path, tmp_path):
    return shutil.copytree(path, tmp_path / "run")


@stored("*run*s/*")
def test_a_run_has_its_policies_and_its_buffer(run, expected):
    assert_holds(observe.run_folder(run, expected["obs"]), expected["found"], ROUNDING)


@stored("run_folders/*")
def test_a_run_resumes_with_its_weights_optimisers_and_buffer(run, expected):
    found, before = expected["found"], observe.newest_buffer(run)
    steps, updates = found["result.env_steps"], found["result.updates"]

    # Without a learning rate, the new checkpoint must have the weights that were restored.
    train_py(f"resume={run}", f"total_steps={steps + 4}", "agent.learning_rate=0")
    result = json.loads((run / "result.json").read_text())
    assert (result["env_steps"], result["updates"]) == (steps + 4, updates + 2)
    assert adam_steps(run) == updates + 2
    actions = {name: value for name, value in found.items() if name.startswith("policy.")}
    # A normaliser goes on from its statistics, so four more steps move the actions only a little.
    tolerance = 0.05 if "normalize: true" in (run / "config.yaml").read_text() else ROUNDING
    assert_holds({"policy": observe.policy(load_policy(run), expected["obs"])}, actions, tolerance)

    after = observe.newest_buffer(run)
    assert 0 < after.stats()["added"] - before.stats()["added"] <= 4
    evicted = after.stats()["evicted"] - before.stats()["evicted"]
    assert len(steps_in(before) - steps_in(after)) <= evicted < len(before)


@stored("actor_runs/*")
def test_a_run_of_actors_resumes_with_its_weights_and_steps(run, expected):
    found, before = expected["found"], observe.newest_buffer(run)
    steps = found["result.env_steps"]
    more = [f"total_steps={steps + 4}", "actors.count=0", "buffer.capacity=200"]
    train_py(f"resume={run}", "agent.learning_rate=0", *more)
    assert adam_steps(run) == found["result.updates"] + 2
    assert steps_in(before) < steps_in(observe.newest_buffer(run))


@stored("run_folders/sac")
def test_a_run_is_evaluated_and_learns_on(run, expected, capsys):
    steps = expected["found"]["result.env_steps"]
    train_py(f"evaluate={run}")
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["env_steps"] == steps
    train_py(f"resume={run}", f"total_steps={steps + 20}")
    change = load_policy(run)(expected["obs"]) - expected["found"]["policy.first"]
    assert abs(change).max() > 0.01


class EpisodeSteps(Logger):
    """Keeps the environment steps at which `Collect` charts an episode."""

    name, version = "steps", 0

    def __init__(self):
        super().__init__()
        self.steps = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.steps += [step] if "charts/episodic_return" in metrics else []


@stored("lightning/*.ckpt")
def test_a_lightning_checkpoint_brings_its_buffer_and_trains_on(path, expected, tmp_path):
    checkpoint = shutil.copytree(path.parent, tmp_path / "lightning") / path.name
    assert_holds(observe.lightning(*fit(epochs=1, checkpoint=checkpoint)), expected)

    trainer, buffer = fit(epochs=2, checkpoint=checkpoint, logger=(logger := EpisodeSteps()))
    assert trainer.global_step == 2 * expected["global_step"]
    assert buffer.stats()["added"] > expected["stats.added"]
    assert min(logger.steps) > expected["stats.added"]
