"""The schema of a run's config. `configs/config.yaml` has the defaults; docs/training.md explains.

Each setting is annotated with its role. A key that a later release adds needs a default here, which
must be how earlier runs behaved, so that they still open and compare.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlbuffers.checks import real_number, whole_number
from rlbuffers.training.config import typed
from rlbuffers.training.config.roles import (
    Keys,
    Learning,
    Role,
    Roles,
    Running,
    Scoring,
    Start,
    Task,
    Watching,
)
from rlbuffers.training.errors import UsageError

Node = dict[str, Any]  # has a `_target_`, and is checked against that when it is built
LoggerName = Literal["tensorboard", "csv", "wandb"]


@dataclass(frozen=True)
class EnvConfig:
    id: Task[str]
    num_envs: Running[int] = 1
    vectorization: Running[Literal["sync", "async", "native"]] = "sync"
    frame_stack: Task[int] = 1
    action_repeat: Task[int | None] = None
    clip_rewards: Task[bool] = False
    life_loss: Task[bool] = False
    total_steps: Watching[int | None] = None  # a protocol's, for the run's default to refer to
    compressible: Watching[bool] = False  # for the Atari experiments' buffer.compress to refer to
    kwargs: Task[dict[str, Any]] = field(default_factory=dict)
    wrappers: Task[list[Node]] = field(default_factory=list)

    def __post_init__(self) -> None:
        _at_least(self, "env.", num_envs=1, frame_stack=1, action_repeat=1)


@dataclass(frozen=True)
class EvalEnvConfig:
    kwargs: Scoring[dict[str, Any]] = field(default_factory=dict)
    wrappers: Scoring[list[Node] | None] = None


@dataclass(frozen=True)
class EvalConfig:
    every: Watching[int | None]
    episodes: Watching[int]
    final_episodes: Watching[int | None]
    num_envs: Watching[int]
    max_episode_steps: Scoring[int]
    video: Watching[str | None]
    epsilon: Scoring[float] = 0.0
    env: EvalEnvConfig = field(default_factory=EvalEnvConfig)

    def __post_init__(self) -> None:
        _at_least(self, "eval.", every=1, episodes=1, final_episodes=1)
        _at_least(self, "eval.", num_envs=1, max_episode_steps=1)
        real_number(self.epsilon, "eval.epsilon", 0, 1)


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: Watching[int | None]
    every_minutes: Watching[float | None]
    keep: Watching[int]

    def __post_init__(self) -> None:
        _at_least(self, "checkpoint.", every_steps=1, keep=1)
        if self.every_minutes is not None:
            real_number(self.every_minutes, "checkpoint.every_minutes", 1e-6)


@dataclass(frozen=True)
class ActorsConfig:
    count: Running[int] = 0
    address: Watching[str | None] = None
    sync_every: Running[int] = 100
    chunk_steps: Running[int] = 32
    chunks_ahead: Running[int] = 2
    max_failures: Watching[int] = 3
    timeout: Watching[float] = 300

    def __post_init__(self) -> None:
        _at_least(self, "actors.", count=0, sync_every=1, chunk_steps=1, chunks_ahead=1)
        whole_number(self.max_failures, "actors.max_failures", 1)
        real_number(self.timeout, "actors.timeout", 1)
        if self.address is not None and not self.count:
            raise UsageError("actors.address names a cluster for actors. Set actors.count too.")


@dataclass(frozen=True)
class DebugConfig:
    sync: Running[bool] = False


_AGENT = Keys(roles={"initial_temperature": Role.START})
_NETWORK = Keys(roles={"conv": Role.RUNNING}, absent={"contrast_init": False, "normalize": False})
_BUFFER = Keys(
    roles={
        **dict.fromkeys(["storage", "compress", "writer"], Role.RUNNING),
        "directory": Role.WATCHING,
    },
    absent={
        **dict.fromkeys(["writer", "finite", "on_bad_step", "missing_final"]),
        "compress": False,
        "sampler.min_priority": 1,
    },
)
_TRAINER = Keys(
    roles={
        **dict.fromkeys(["logger", "profiler", "detect_anomaly"], Role.WATCHING),
        **dict.fromkeys(["enable_progress_bar", "enable_model_summary"], Role.WATCHING),
        "enable_checkpointing": Role.WATCHING,
        "precision": Role.LEARNING,
    }
)


@dataclass(frozen=True)
class RunConfig:
    seed: Learning[int]
    total_steps: Running[int]
    stop_at_return: Running[float | None]
    learning_starts: Learning[int]
    random_steps: Learning[int]
    batch_size: Learning[int]
    replay_ratio: Learning[float]
    final_beta: Learning[float | None]
    prefill: Start[str | None]
    capture: Running[bool]
    overlap: Running[bool]
    threads: Running[int | None]
    log_every: Watching[int]
    rank_timeout: Watching[float]
    resume: Watching[str | None]
    evaluate: Watching[str | None]
    eval: EvalConfig
    checkpoint: CheckpointConfig
    env: EnvConfig
    agent: Annotated[Node, Role.LEARNING, _AGENT]
    network: Annotated[Node, Role.LEARNING, _NETWORK]
    buffer: Annotated[Node, Role.LEARNING, _BUFFER]
    trainer: Annotated[Node, Role.RUNNING, _TRAINER]
    init_from: Start[str | None] = None
    overlap_add: Running[bool] = False
    matmul_precision: Learning[Literal["highest", "high", "medium"] | None] = None
    logger: Watching[list[LoggerName] | LoggerName | None] = "tensorboard"
    agent_defaults: Watching[dict[str, Any]] = field(
        default_factory=dict
    )  # that other keys refer to
    actors: ActorsConfig = field(default_factory=ActorsConfig)
    debug: DebugConfig = field(default_factory=DebugConfig)
    choices: Watching[dict[str, Any]] = field(default_factory=dict)  # of the groups, in a saved run
    changes: Watching[list[dict[str, Any]]] = field(default_factory=list)  # by earlier resumes

    def __post_init__(self) -> None:
        _at_least(self, "", seed=0, total_steps=1, learning_starts=0, random_steps=0)
        _at_least(self, "", batch_size=1, threads=1, log_every=1)
        real_number(self.replay_ratio, "replay_ratio", 0)
        real_number(self.rank_timeout, "rank_timeout", 2)
        if self.final_beta is not None:
            real_number(self.final_beta, "final_beta", 0)
        if self.stop_at_return is not None and self.eval.every is None:
            raise UsageError("stop_at_return needs evaluations along the way. Set eval.every.")


ROLES = Roles(RunConfig)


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
