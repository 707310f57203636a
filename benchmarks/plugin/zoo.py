"""sb3-contrib's algorithms, gSDE and HER, beside ours: python -m benchmarks.plugin.zoo

The sides of a case have the same arguments. Our compiled side is given `compile=True`, since the
default does not compile a run as short as these. SBX multiplies in TF32 on a GPU, and is optional:
pip install sbx-rl
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.harness import report, sides
from benchmarks.harness.processes import forbid_fallbacks
from benchmarks.harness.sides import Side
from benchmarks.plugin import against_sbx
from benchmarks.sb3_agents import Pong
from rlbuffers.adapters import sb3 as our_sb3
from rlbuffers.adapters import sb3_contrib as our_contrib

_TURN_SECONDS = 0.25


class _Case(NamedTuple):
    algorithm: str
    options: dict[str, Any]
    policy: str = "MlpPolicy"
    env: Callable[[], Any] = lambda: "HalfCheetah-v5"
    is_in_sbx: bool = False


def _fetch_reach() -> Any:
    return VecNormalize(make_vec_env("gymnasium_robotics:FetchReach-v4"))


_CROSSQ = {"net_arch": {"pi": [256, 256], "qf": [1024, 1024]}}  # sb3-contrib's default
_PONG = {"buffer_size": 80_000, "train_freq": 1, "gradient_steps": 4, "exploration_fraction": 1e-9}
_HER = {"replay_buffer_class": stable_baselines3.HerReplayBuffer}
CASES = {
    "TQC, HalfCheetah": _Case("TQC", {}, is_in_sbx=True),
    "CrossQ, HalfCheetah": _Case("CrossQ", {"policy_kwargs": _CROSSQ}, is_in_sbx=True),
    "SAC with gSDE, HalfCheetah": _Case("SAC", {"use_sde": True}),
    "SAC with HER, FetchReach": _Case("SAC", _HER, "MultiInputPolicy", _fetch_reach),
    "QR-DQN, Pong": _Case("QRDQN", _PONG, "CnnPolicy", partial(Pong, 32)),
}


def speeds(device: str, patience: float = sides.PATIENCE) -> Iterator[dict[str, Any]]:
    """Prints each case's row as it comes. On the CPU, there is neither compiling nor SBX."""
    makers: dict[sides.Name, Callable[[], Side]] = {}
    for name, case in CASES.items():
        plain, ours = (sb3_contrib, our_contrib)
        if case.algorithm == "SAC":
            plain, ours = (stable_baselines3, our_sb3)
        makers[name, "plain"] = partial(_in_torch, plain, case, device)
        makers[name, "ours"] = partial(_in_torch, ours, case, device, compile=False)
        if device == "cuda":
            makers[name, "ours, compiled"] = partial(_in_torch, ours, case, device, compile=True)
        if device == "cuda" and case.is_in_sbx:
            sbx = partial(against_sbx.in_jax, case.algorithm, case.env(), device, **case.options)
            makers[name, "SBX"] = sbx
    with sides.prepared(makers, patience) as races:
        for name in CASES:
            record = {"kind": "plugin", "name": name, "device": device, **races.notes(name)}
            record["figures"] = races.speeds(name, _TURN_SECONDS)
            report.show([record])
            yield record


def _in_torch(library: Any, case: _Case, device: str, **options: Any) -> Side:
    forbid_fallbacks()
    kind = getattr(library, case.algorithm)
    model = kind(case.policy, case.env(), device=device, **case.options, **options)
    # Past the start of learning and the recording; on a GPU, also the audit of a hundredth replay.
    updates = 330 if device == "cuda" else 24
    steps = model.learning_starts + updates * model.n_envs // model.gradient_steps
    return against_sbx.side_of(model, getattr(torch, device).synchronize, steps)


if __name__ == "__main__":
    arguments = sides.command_line(__doc__)
    list(speeds(arguments.device, arguments.patience))
