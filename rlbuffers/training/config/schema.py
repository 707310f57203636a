"""The schema of a run's config. `configs/config.yaml` has the defaults; docs/training.md explains.

A key that a later release adds needs a default here, so that saved runs still open.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlbuffers.checks import real_number, whole_number
from rlbuffers.training.config import typed
from rlbuffers.training.errors import UsageError

Node = dict[str, Any]  # has a `_target_`, and is checked against that when it is built
LoggerName = Literal["tensorboard", "csv", "wandb"]


@dataclass(frozen=True)
class EnvConfig:
    id: str
    num_envs: int = 1
    vectorization: Literal["sync", "async", "native"] = "sync"
    frame_stack: int = 1
    action_repeat: int | None = None
    clip_rewards: bool = False
    life_loss: bool = False
    total_steps: int | None = None  # a protocol's, which the run's own default refers to
    compressible: bool = False  # what the Atari experiments' buffer.compress refers to
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[Node] = field(default_factory=list)

    def __post_init__(self) -> None:
        _at_least(self, "env.", num_envs=1, frame_stack=1, action_repeat=1)


@dataclass(frozen=True)
class EvalEnvConfig:
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[Node] | None = None


@dataclass(frozen=True)
class EvalConfig:
    every: int | None
    episodes: int
    final_episodes: int | None
    num_envs: int
    max_episode_steps: int
    video: str | None
    epsilon: float = 0.0
    env: EvalEnvConfig = field(default_factory=EvalEnvConfig)

    def __post_init__(self) -> None:
        _at_least(self, "eval.", every=1, episodes=1, final_episodes=1)
        _at_least(self, "eval.", num_envs=1, max_episode_steps=1)
        real_number(self.epsilon, "eval.epsilon", 0, 1)


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int | None
    every_minutes: float | None
    keep: int

    def __post_init__(self) -> None:
        _at_least(self, "checkpoint.", every_steps=1, keep=1)
        if self.every_minutes is not None:
            real_number(self.every_minutes, "checkpoint.every_minutes", 1e-6)


@dataclass(frozen=True)
class ActorsConfig:
    count: int = 0
    address: str | None = None
    sync_every: int = 100
    chunk_steps: int = 32
    chunks_ahead: int = 2
    max_failures: int = 3
    timeout: float = 300

    def __post_init__(self) -> None:
        _at_least(self, "actors.", count=0, sync_every=1, chunk_steps=1, chunks_ahead=1)
        whole_number(self.max_failures, "actors.max_failures", 1)
        real_number(self.timeout, "actors.timeout", 1)
        if self.address is not None and not self.count:
            raise UsageError("actors.address names a cluster for actors. Set actors.count too.")


@dataclass(frozen=True)
class DebugConfig:
    sync: bool = False


@dataclass(frozen=True)
class RunConfig:
    seed: int
    total_steps: int
    stop_at_return: float | None
    learning_starts: int
    random_steps: int
    batch_size: int
    replay_ratio: float
    final_beta: float | None
    prefill: str | None
    capture: bool
    overlap: bool
    threads: int | None
    log_every: int
    rank_timeout: float
    resume: str | None
    evaluate: str | None
    eval: EvalConfig
    checkpoint: CheckpointConfig
    env: EnvConfig
    agent: Node
    network: Node
    buffer: Node
    trainer: Node
    overlap_add: bool = False
    matmul_precision: Literal["highest", "high", "medium"] | None = None
    logger: list[LoggerName] | LoggerName | None = "tensorboard"
    agent_defaults: dict[str, Any] = field(default_factory=dict)  # that other keys refer to
    actors: ActorsConfig = field(default_factory=ActorsConfig)
    debug: DebugConfig = field(default_factory=DebugConfig)
    choices: dict[str, Any] = field(default_factory=dict)  # of the config groups, in a saved run

    def __post_init__(self) -> None:
        _at_least(self, "", seed=0, total_steps=1, learning_starts=0, random_steps=0)
        _at_least(self, "", batch_size=1, threads=1, log_every=1)
        real_number(self.replay_ratio, "replay_ratio", 0)
        real_number(self.rank_timeout, "rank_timeout", 2)
        if self.final_beta is not None:
            real_number(self.final_beta, "final_beta", 0)
        if self.stop_at_return is not None and self.eval.every is None:
            raise UsageError("stop_at_return needs evaluations along the way. Set eval.every.")


def resolved(config: DictConfig) -> dict[str, Any]:
    try:
        plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return plain


def checked_config(plain: dict[str, Any]) -> RunConfig:
    return typed.convert(plain, RunConfig, "")


def _at_least(config: Any, prefix: str, **bounds: int) -> None:
    for name, least in bounds.items():
        if getattr(config, name) is not None:
            whole_number(getattr(config, name), prefix + name, least)
