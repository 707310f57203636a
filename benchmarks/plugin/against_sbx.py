"""SB3, SBX and our classes for SB3 on Ant-v5: python -m benchmarks.plugin.against_sbx

Each library has its own defaults. So SBX multiplies in TF32 on a GPU, and its TD3 has layers of 256
and 256 where the others have 400 and 300. Our compiled side is given `compile=True`, since the
default does not compile a run as short as these. SBX is optional: pip install sbx-rl
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.logger import Logger

from benchmarks.harness import report, sides
from benchmarks.harness.processes import forbid_fallbacks
from benchmarks.harness.sides import Side, Unavailable
from benchmarks.plugin.sb3 import go_on
from rlbuffers.adapters import sb3

_CASES: dict[str, tuple[str, dict[str, int]]] = {
    "SAC, Ant": ("SAC", {}),
    "TD3, Ant": ("TD3", {}),
    "SAC, Ant, 32 updates at once": ("SAC", {"train_freq": 32, "gradient_steps": 32}),
}
# Past the start of learning, all compiling, and the audit of each graph's hundredth replay.
_WARM_UP_STEPS = 352
_TURN_SECONDS = 0.25


def speeds(device: str, patience: float = sides.PATIENCE) -> Iterator[dict[str, Any]]:
    libraries = {
        "SB3": partial(_in_torch, stable_baselines3),
        "SBX": in_jax,
        "ours": partial(_in_torch, sb3, compile=False),
        "ours, compiled": partial(_in_torch, sb3, compile=True),
    }
    makers = {
        (case, side): partial(make, algorithm, "Ant-v5", device, **options)
        for case, (algorithm, options) in _CASES.items()
        for side, make in libraries.items()
    }
    with sides.prepared(makers, patience) as races:
        for case in _CASES:
            about = {"kind": "sbx", "name": case, "device": device, **races.notes(case)}
            yield about | {"figures": races.speeds(case, _TURN_SECONDS)}


def _in_torch(library: Any, algorithm: str, env: str, device: str, **options: Any) -> Side:
    forbid_fallbacks()
    model = getattr(library, algorithm)("MlpPolicy", env, seed=0, device=device, **options)
    return side_of(model, getattr(torch, device).synchronize)


def in_jax(algorithm: str, env: str, device: str, **options: Any) -> Side:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    try:
        import jax
        import sbx
    except ImportError as error:
        raise Unavailable(f"not importable: {error}") from error
    if device == "cuda" and jax.default_backend() != "gpu":
        raise Unavailable("JAX has no GPU")
    model = getattr(sbx, algorithm)("MlpPolicy", env, seed=0, device="cpu", **options)
    states = [name for name in vars(model.policy) if name.endswith("_state")]
    return side_of(model, lambda: jax.block_until_ready([getattr(model.policy, x) for x in states]))


def side_of(model: Any, wait: Callable[[], Any], warm_up_steps: int = _WARM_UP_STEPS) -> Side:
    model.set_logger(Logger(None, []))  # or each call of `learn` makes a logger and its folder

    def run(steps: int) -> int:
        taken = go_on(model, steps)
        wait()
        return taken

    return sides.warmed_up(run, warm_up_steps)


if __name__ == "__main__":
    arguments = sides.command_line(__doc__)
    report.show(speeds(arguments.device, arguments.patience))
