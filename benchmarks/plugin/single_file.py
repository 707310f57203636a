"""SAC as people write it in one file: python -m benchmarks.plugin.single_file

The whole program races with SB3's buffer, and with ours and two `@capture` lines. Its update alone
races captured, compiled, and under `torch.compile` with a CUDA graph made by hand.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common import buffers
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import report, sides
from benchmarks.harness.processes import forbid_fallbacks
from benchmarks.harness.sides import Side
from rlbuffers import capture
from rlbuffers.adapters.sb3 import ArenaReplayBuffer

GAMMA, TAU, BATCH_SIZE, LEARNING_STARTS = 0.99, 0.005, 256, 100
_PRECISIONS = ("highest", "high")
_WARM_UP_UPDATES = 20

Decorator = Callable[[Any], Any]


class Program(NamedTuple):
    train: Callable[[int], None]  # for so many more steps
    update: Callable[[], None]
    learn: Callable[[Any], None]  # the update from a batch
    actor: nn.Module


def _undecorated(function: Any) -> Any:
    return function


def _mlp(inputs: int, outputs: int, device: str) -> nn.Module:
    layers = nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(256, outputs)).to(device)


def sac(
    buffer_class: type,
    device: str,
    on_act: Decorator = _undecorated,
    on_learn: Decorator = _undecorated,
    on_update: Decorator = _undecorated,
    **adam: bool,
) -> Program:
    """The decorators are for the policy, the update without its draw, and the whole update."""
    env = gym.make("HalfCheetah-v5")
    observations, actions = env.observation_space.shape[0], env.action_space.shape[0]
    buffer = buffer_class(1_000_000, env.observation_space, env.action_space, device)
    actor = _mlp(observations, 2 * actions, device)
    critics = nn.ModuleList([_mlp(observations + actions, 1, device) for _ in range(2)])
    targets = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = torch.zeros((), device=device, requires_grad=True)
    actor_optimizer = torch.optim.Adam(actor.parameters(), 3e-4, **adam)
    critic_optimizer = torch.optim.Adam(critics.parameters(), 3e-4, **adam)
    alpha_optimizer = torch.optim.Adam([log_alpha], 3e-4, **adam)

    def policy(obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = actor(obs).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        sample = normal.rsample()
        action = sample.tanh()
        log_prob = normal.log_prob(sample) - (1 - action**2 + 1e-6).log()
        return action, log_prob.sum(-1, keepdim=True)

    def q_values(networks: nn.ModuleList, obs: Tensor, action: Tensor) -> list[Tensor]:
        return [network(torch.cat([obs, action], -1)) for network in networks]

    def step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    @on_act
    def act(obs: np.ndarray) -> Tensor:
        with torch.no_grad():
            return policy(torch.as_tensor(obs, device=device).float())[0]

    @on_learn
    def learn(data: Any) -> None:
        alpha = log_alpha.detach().exp()
        obs, next_obs = data.observations.float(), data.next_observations.float()
        with torch.no_grad():
            next_action, next_log_prob = policy(next_obs)
            next_value = (
                torch.min(*q_values(targets, next_obs, next_action)) - alpha * next_log_prob
            )
            q_target = data.rewards + GAMMA * (1 - data.dones) * next_value
        q1, q2 = q_values(critics, obs, data.actions)
        step(critic_optimizer, F.mse_loss(q1, q_target) + F.mse_loss(q2, q_target))
        action, log_prob = policy(obs)
        step(
            actor_optimizer, (alpha * log_prob - torch.min(*q_values(critics, obs, action))).mean()
        )
        step(alpha_optimizer, -(log_alpha * (log_prob.detach() - actions)).mean())
        for target, weight in zip(targets.parameters(), critics.parameters(), strict=True):
            target.data.copy_(TAU * weight.data + (1 - TAU) * target.data)

    @on_update
    def update() -> None:
        learn(buffer.sample(BATCH_SIZE))

    obs, taken = env.reset(seed=0)[0], 0

    def train(steps: int) -> None:
        nonlocal obs, taken
        for _ in range(steps):
            action = act(obs).cpu().numpy()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add(obs, next_obs, action, reward, terminated, [{}])
            obs = env.reset()[0] if terminated or truncated else next_obs
            if (taken := taken + 1) > LEARNING_STARTS:
                update()

    return Program(train, update, learn, actor)


def speeds(device: str, patience: float = sides.PATIENCE) -> Iterator[dict[str, Any]]:
    """The update alone at each precision, and then the whole program."""
    updates = {
        "captured": partial(_captured_update, compile=False),
        "compiled": partial(_captured_update, compile=True),
        "by hand": partial(_update_by_hand, foreach=True),
        "by hand, fused Adam": partial(_update_by_hand, fused=True),
    }
    makers = {
        (precision, side): partial(_at_precision, precision, make, device)
        for precision in _PRECISIONS
        for side, make in updates.items()
    }
    makers["steps", "plain"] = partial(_plain_steps, device)
    makers["steps", "ours"] = partial(_captured_steps, device, compile=False)
    makers["steps", "ours, compiled"] = partial(_captured_steps, device, compile=True)
    about = {"name": "SAC in one file", "device": device}
    with sides.prepared(makers, patience) as races:
        for precision in _PRECISIONS:
            figures = races.microseconds(precision, seconds=0.15)
            record = {"kind": "update", **about, "precision": precision, "figures": figures}
            yield record | races.notes(precision)
        figures = races.speeds("steps", seconds=0.3)
        yield {"kind": "plugin", **about, "figures": figures, **races.notes("steps")}


def _at_precision(precision: str, make: Callable[[str], Side], device: str) -> Side:
    torch.set_float32_matmul_precision(precision)
    return make(device)


def _plain_steps(device: str) -> Side:
    return _steps(sac(buffers.ReplayBuffer, device), device)


def _captured_steps(device: str, compile: bool) -> Side:
    program = _captured_sac(
        device, compile, on_act=capture(device=device, strict=True, compile=compile)
    )
    side = _steps(program, device)
    _require_graph(program, device, compile)
    return side


def _steps(program: Program, device: str) -> Side:
    def run(steps: int) -> int:
        program.train(steps)
        getattr(torch, device).synchronize()
        return steps

    return sides.warmed_up(run, LEARNING_STARTS + _WARM_UP_UPDATES)


def _captured_update(device: str, compile: bool) -> Side:
    program = _captured_sac(device, compile)
    side = _updates(program, program.update, device)
    _require_graph(program, device, compile)
    return side


def _captured_sac(device: str, compile: bool, on_act: Decorator = _undecorated) -> Program:
    forbid_fallbacks()
    decorator = capture(device=device, strict=True, compile=compile)
    if device == "cpu":  # where a draw cannot be captured
        return sac(ArenaReplayBuffer, device, on_act, on_learn=decorator)
    return sac(ArenaReplayBuffer, device, on_act, on_update=decorator)


def _require_graph(program: Program, device: str, compiled: bool) -> None:
    update: Any = program.learn if device == "cpu" else program.update
    if not update.captured or update.compiled != compiled:
        raise AssertionError(f"The update has {update.captured=} and {update.compiled=}.")


def _update_by_hand(device: str, **adam: bool) -> Side:
    """LeanRL's recipe: all but the draw is under `torch.compile`, and all is in one CUDA graph.

    Inductor compiles Adam's `foreach` step, and leaves the `fused` one to torch's kernel. Either
    may be the faster, so both race. On the CPU there is no graph.
    """
    torch.distributions.Distribution.set_default_validate_args(False)
    on_gpu = device == "cuda"
    program = sac(ArenaReplayBuffer, device, on_learn=torch.compile, capturable=on_gpu, **adam)
    return _updates(program, sides.CudaGraph(program.update) if on_gpu else program.update, device)


def _updates(program: Program, update: Callable[[], None], device: str) -> Side:
    """Updates are queued one after another, and only the last is waited for."""

    def run(count: int) -> int:
        for _ in range(count):
            update()
        getattr(torch, device).synchronize()
        return count

    program.train(LEARNING_STARTS)
    side = sides.warmed_up(run, _WARM_UP_UPDATES)
    weight = next(program.actor.parameters()).detach()
    before = weight.clone()
    run(1)
    if torch.equal(weight, before) or not weight.isfinite().all():
        raise AssertionError("The update does not train the actor.")
    return side


if __name__ == "__main__":
    arguments = sides.command_line(__doc__)
    report.show(speeds(arguments.device, arguments.patience))
