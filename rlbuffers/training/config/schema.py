"""The types and roles of a run's settings. docs/training.md explains them.

Their defaults are in `configs/`. A key that a later release adds goes into `base.yaml` there, with
the value that earlier runs behaved as, so that they still open and compare. The few defaults here
are for keys that only some configs have.
"""

import copy
from dataclasses import dataclass, field
from importlib import resources
from typing import Annotated, Any, Literal

import yaml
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
    num_envs: Running[int]
    vectorization: Running[Literal["sync", "async", "native"]]
    frame_stack: Task[int]
    action_repeat: Task[int | None]
    clip_rewards: Task[bool]
    life_loss: Task[bool]
    kwargs: Task[dict[str, Any]]
    wrappers: Task[list[Node]]
    total_steps: Watching[int | None] = None  # a protocol's, for the run's default to refer to
    compressible: Watching[bool] = False  # for an experiment's buffer.compress to refer to
    explodes: Watching[bool] = False  # for network.normalize to refer to
    renderer: Running[Literal["auto", "egl", "osmesa", "glfw"] | None] = None  # the Control Suite's

    def __post_init__(self) -> None:
        _at_least(self, "env.", num_envs=1, frame_stack=1, action_repeat=1)


@dataclass(frozen=True)
class EvalEnvConfig:
    kwargs: Scoring[dict[str, Any]]
    wrappers: Scoring[list[Node] | None]


@dataclass(frozen=True)
class EvalConfig:
    every: Watching[int | None]
    episodes: Watching[int]
    final_episodes: Watching[int | None]
    num_envs: Watching[int]
    max_episode_steps: Scoring[int]
    video: Watching[str | None]
    record: Watching[str | None]
    epsilon: Scoring[float]
    env: EvalEnvConfig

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
    count: Running[int]
    address: Watching[str | None]
    sync_every: Running[int]
    chunk_steps: Running[int]
    chunks_ahead: Running[int]
    max_failures: Watching[int]
    timeout: Watching[float]

    def __post_init__(self) -> None:
        _at_least(self, "actors.", count=0, sync_every=1, chunk_steps=1, chunks_ahead=1)
        whole_number(self.max_failures, "actors.max_failures", 1)
        real_number(self.timeout, "actors.timeout", 1)
        if self.address is not None and not self.count:
            raise UsageError("actors.address names a cluster for actors. Set actors.count too.")


@dataclass(frozen=True)
class DebugConfig:
    sync: Running[bool] = False


_AGENT = Keys(
    roles={"initial_temperature": Role.START},
    absent={
        "bc_weight": 0,
        "num_critics": 2,
        "min_over": None,
        "critic_layer_norm": False,
        "entropy_in_target": True,
    },
)
_NETWORK = Keys(roles={"conv": Role.RUNNING}, absent={"contrast_init": False, "normalize": False})
_BUFFER = Keys(
    roles={
        **dict.fromkeys(["storage", "compress", "writer"], Role.RUNNING),
        "directory": Role.WATCHING,
    },
    absent={"compress": False, "sampler.min_priority": 1},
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
    init_from: Start[str | None]
    compile: Running[Literal[True, False, "gpu"] | None]
    overlap_add: Running[bool]
    matmul_precision: Learning[Literal["highest", "high", "medium"] | None]
    logger: Watching[list[LoggerName] | LoggerName | None]
    actors: ActorsConfig
    demonstrations: Running[str | None]  # the file may move; a checkpoint has its steps' checksum
    demonstration_ratio: Learning[float]
    offline: Task[bool]
    agent_defaults: Watching[dict[str, Any]] = field(default_factory=dict)  # for keys to refer to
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
        if self.compile is True and not self.capture:
            raise UsageError("compile=true compiles the captured update, so it needs capture=true.")
        if self.stop_at_return is not None and self.eval.every is None:
            raise UsageError("stop_at_return needs evaluations along the way. Set eval.every.")
        real_number(self.demonstration_ratio, "demonstration_ratio", 0, 1)
        if self.offline:
            self._check_offline()
        if self.demonstrations:
            self._check_mix()

    @property
    def demonstrations_in_a_batch(self) -> int:
        return round(self.demonstration_ratio * self.batch_size) if self.demonstrations else 0

    def _check_offline(self) -> None:
        if self.demonstrations:
            raise UsageError(
                "offline=true learns from prefill alone, so there is nothing to mix demonstrations "
                "with. Give that data as prefill, and leave demonstrations out."
            )
        if not self.prefill:
            raise UsageError(
                "offline=true has no data to learn from. Give it as prefill=FILE. To make such a "
                "file of a run's episodes, use evaluate=RUN eval.record=FILE."
            )
        if self.actors.count:
            raise UsageError("offline=true steps no environments, so leave actors.count out.")

    def _check_mix(self) -> None:
        if self.demonstrations_in_a_batch == 0:
            lacking, remedy = "demonstration", "leave demonstrations out"
        elif self.demonstrations_in_a_batch == self.batch_size:
            lacking, remedy = "step of the run's own", "give the data as prefill, with offline=true"
        else:
            return
        raise UsageError(
            f"demonstration_ratio={self.demonstration_ratio:g} leaves no {lacking} in a batch of "
            f"{self.batch_size:,}. Bring it nearer to 0.5, raise batch_size, or {remedy}."
        )


_BASE = yaml.safe_load(resources.files("rlbuffers.configs").joinpath("base.yaml").read_bytes())
ROLES = Roles(RunConfig, _BASE)


def resolved(config: DictConfig) -> dict[str, Any]:
    try:
        plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return plain


def checked_config(plain: dict[str, Any]) -> RunConfig:
    return typed.convert(_completed(plain, _BASE), RunConfig, "")


def _completed(node: Any, base: Any) -> Any:
    """Adds the keys of `base` that `node` lacks, in every group."""
    if not (isinstance(node, dict) and isinstance(base, dict)):
        return node
    own = {key: _completed(value, base.get(key)) for key, value in node.items()}
    return copy.deepcopy(base) | own


def _at_least(config: Any, prefix: str, **bounds: int) -> None:
    for name, least in bounds.items():
        if getattr(config, name) is not None:
            whole_number(getattr(config, name), prefix + name, least)
