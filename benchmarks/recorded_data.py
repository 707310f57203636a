"""What is learned from a trained policy's recorded episodes: offline, and as demonstrations.

Each part trains its policy, records it, and runs the seeds, at sizes that suit one CPU core.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.processes import isolated
from benchmarks.harness.timing import Figure
from benchmarks.training import composed
from rlbuffers.training import train
from rlbuffers.training.policy import evaluate

_POLICY_SEED = 100  # so that no run which learns from the episodes has the seed that made them

_CHEETAH_POLICY = "experiment=halfcheetah_sac total_steps=80_000 replay_ratio=0.5 eval.every=null"
_CHEETAH_EPISODES = 100
# The paper's settings are for a million updates. These stay nearer the data, and learn sooner.
_TD3_BC = (
    "experiment=halfcheetah_td3bc total_steps=50_000 batch_size=128 agent.learning_rate=1e-3 "
    "agent.bc_weight=4 eval.every=null eval.final_episodes=50"
)

# FetchReach gives -1 for each of 50 steps on which the gripper is not at its goal. FetchPush takes
# hindsight and most of an hour for one run, and SAC alone does not solve it at all.
_REACH = (
    "experiment=fetch_sac env.id=FetchReach-v4 env.num_envs=4 buffer/sampler=uniform "
    "learning_starts=1000 batch_size=128 replay_ratio=0.5 network.hidden=[64,64] "
    "agent.target_entropy=null buffer.capacity=100_000 log_every=500"
)
_REACH_POLICY = f"{_REACH} total_steps=10_000 eval.every=null"
_REACH_EPISODES = 25
# A mean return of -5 needs nine in ten episodes to reach the goal.
_UNTIL_SOLVED = (
    f"{_REACH} buffer/relabel=none total_steps=60_000 stop_at_return=-5 eval.every=500 "
    "eval.episodes=50"
)


def offline(seeds: Sequence[int]) -> Iterator[dict[str, Any]]:
    """TD3+BC's return on HalfCheetah, against that of the episodes which it learns from."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "episodes.npz")
        theirs = isolated(_recorded, _CHEETAH_POLICY, _CHEETAH_EPISODES, file)
        for seed in seeds:
            ours = isolated(_learned, _TD3_BC, seed, f"prefill={file}")["eval_return"]
            values = {"the data": theirs, "TD3+BC": ours, "percent": 100 * ours / theirs}
            yield _record("offline", "HalfCheetah", seed, values)


def demonstrations(seeds: Sequence[int]) -> Iterator[dict[str, Any]]:
    """The steps that SAC takes to solve FetchReach: alone, and with the episodes in two ways."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "episodes.npz")
        isolated(_recorded, _REACH_POLICY, _REACH_EPISODES, file)
        ways = {"alone": [], **{key: [f"{key}={file}"] for key in ("prefill", "demonstrations")}}
        for seed in seeds:
            steps = {
                way: isolated(_learned, _UNTIL_SOLVED, seed, *overrides)["env_steps"]
                for way, overrides in ways.items()
            }
            percent = 100 * steps["demonstrations"] / steps["alone"]
            yield _record("demonstrations", "FetchReach", seed, steps | {"percent": percent})


def _recorded(settings: str, episodes: int, file: Path) -> float:
    """Trains a policy and records its episodes. Returns their mean return."""
    overrides = [*settings.split(), f"seed={_POLICY_SEED}"]
    with tempfile.TemporaryDirectory() as run:
        train(composed([*overrides, "eval.final_episodes=1"]), run)
        recording = [f"eval.final_episodes={episodes}", f"eval.record={file}"]
        return evaluate(composed([*overrides, *recording]), run)["eval_return"]


def _learned(settings: str, seed: int, *overrides: str) -> dict[str, Any]:
    overrides += (f"seed={seed}", "trainer.enable_checkpointing=false")
    with tempfile.TemporaryDirectory() as run:
        return train(composed([*settings.split(), *overrides]), run)


def _record(kind: str, name: str, seed: int, values: dict[str, float]) -> dict[str, Any]:
    figures = {column: Figure.of([value]) for column, value in values.items()}
    return {"kind": kind, "name": name, "seed": seed, "figures": figures}
