"""The Lightning plugin, without its base classes.

`lightning` and `pytorch_lightning` are two copies of one library whose classes do not mix, so each
has a module that joins these to its own.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import gymnasium as gym
import torch

from rlbuffers.adapters._buffer_files import STATE_KEY, BufferFiles
from rlbuffers.checks import whole_number
from rlbuffers.envs.collector import Collector, Interval
from rlbuffers.envs.rollout import ArrayRollout, Rollout, seed_for
from rlbuffers.envs.spaces import autoreset_of, fields_of, is_batched
from rlbuffers.envs.tensor_rollout import TensorRollout, device_of
from rlbuffers.envs.vector import AsVectorEnv
from rlbuffers.memory.nest import filled, leaf_values, named_fields
from rlbuffers.memory.transfer import transfer
from rlbuffers.memory.values import as_array
from rlbuffers.ops import check
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer

# By name, since each of the two libraries has classes of its own.
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}


def logs_after_this_batch(trainer: Any) -> bool:
    """Says whether Lightning logs after this batch. Only then is it worth waiting for the GPU."""
    # Lightning has no public name for this count. `global_step` counts the steps of all optimisers.
    batches = trainer.fit_loop.epoch_loop.total_batch_idx + 1
    return bool(trainer.log_every_n_steps) and batches % trainer.log_every_n_steps == 0


class CheckIndices:
    """Raises a bad index that a GPU has recorded, before the trainer logs, saves or ends."""

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if logs_after_this_batch(trainer):
            check()

    def _check(self, *_: Any, **__: Any) -> None:
        check()

    on_save_checkpoint = on_train_epoch_end = on_train_end = _check
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _check


class Collect:
    """Steps `envs` into `buffer` after each training batch, with the module's `act(obs)`.

    `act` gets tensors [N, ...] on the module's device and in the trainer's precision, runs without
    grad, and returns N actions.
    warmup_steps: before the first batch, random steps bring the buffer up to this many transitions.
    steps_per_batch: vector steps after each batch.
    seed: of the environments; each rank, and each resume, gets another from it.

    Environments that give tensors get their actions as tensors. Their episodes are charted as a
    mean every `log_every_n_steps` batches, since reading them waits for the GPU.
    """

    def __init__(
        self,
        envs: gym.Env | gym.vector.VectorEnv,
        buffer: ReplayBuffer,
        *,
        warmup_steps: int = 1000,
        steps_per_batch: int = 1,
        seed: int | None = None,
    ) -> None:
        if not isinstance(envs, gym.vector.VectorEnv) and is_batched(envs):
            envs = AsVectorEnv(envs)
        elif not isinstance(envs, gym.vector.VectorEnv):  # EnvPool's are an Env too
            if autoreset_of(envs):
                raise ValueError("Collect resets a single environment itself. Drop its Autoreset.")
            envs = gym.vector.SyncVectorEnv([lambda env=envs: env], autoreset_mode="Disabled")
        if (envs.num_envs, autoreset_of(envs)) != (buffer.num_envs or 1, buffer.autoreset):
            raise ValueError(
                f"{envs.num_envs} environments have autoreset {autoreset_of(envs)!r}, but "
                f"the buffer is for {buffer.num_envs or 1} with {buffer.autoreset!r}. "
                f"Make it with ReplayBuffer.for_env."
            )
        self.buffer = buffer
        self.env_steps = 0
        self._rollout: Rollout = ArrayRollout(envs, buffer)
        self._seed = seed
        self._warmup_steps = whole_number(warmup_steps, "warmup_steps", 0)
        self._steps_per_batch = whole_number(steps_per_batch, "steps_per_batch", 1)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not callable(getattr(pl_module, "act", None)):
            raise ValueError(f"{type(pl_module).__name__} needs act(obs) for Collect.")
        # A tuner trains before on_train_start, with all other callbacks taken away.
        kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
        if stage == "fit" and kinds & _TUNERS:
            self._reset_and_warm_up(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._reset_and_warm_up(trainer)
        policy = _ModulePolicy(trainer, pl_module, self._rollout)
        self._collector = Collector(self._rollout, policy, ranks=trainer.world_size)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        for step in range(self._steps_per_batch):
            is_logged = step == 0 and logs_after_this_batch(trainer)
            charts = self._step(trainer, self._collector, may_wait=is_logged)
            for name, value in charts.items():  # for monitors
                pl_module.log(name, value, logger=False, prog_bar=name.endswith("return"))

    def state_dict(self) -> dict[str, int]:
        return {"env_steps": self.env_steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.env_steps = state["env_steps"]

    def _reset_and_warm_up(self, trainer: Any) -> None:
        base = int(torch.randint(2**30, (), device="cpu")) if self._seed is None else self._seed
        envs = self._rollout.envs
        seed = seed_for(base, trainer.global_rank, self.env_steps)
        self._rollout.reset(seed)
        if not self._rollout.on_device and (device := device_of(self._rollout.obs)):
            if self.buffer.autoreset is None:
                raise ValueError("Collect needs environments on tensors to reset themselves.")
            self._rollout = TensorRollout(envs, self.buffer, device)
            self._rollout.reset(seed)
        collector = Collector(self._rollout, _RandomPolicy(self._rollout), ranks=trainer.world_size)
        # A buffer that has begun to evict is as warm as it will get.
        wanted = max(self._warmup_steps, 1)
        dropped_before = self.buffer.stats().get("dropped", 0)
        while (stats := self.buffer.stats())["size"] < wanted and not stats["full"]:
            if stats.get("dropped", 0) - dropped_before > max(wanted, 100 * envs.num_envs):
                raise ValueError(
                    'Most steps are dropped. With on_bad_step="raise", add() says why.'
                )
            self._step(trainer, collector, may_wait=False)

    def _step(self, trainer: Any, collector: Collector, may_wait: bool) -> dict[str, float]:
        interval = Interval(self.env_steps)
        collector.step(interval)
        if may_wait:
            collector.flush(interval)
        self.env_steps = interval.env_steps
        charts = interval.episodes.get(self.env_steps, {})
        for logger in trainer.loggers if charts else []:
            logger.log_metrics(charts, step=self.env_steps)
        return charts


class _RandomPolicy:
    extras: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout

    def request(self, obs: Any, is_first: Any) -> None:
        pass

    def wait(self) -> Any:
        return self._rollout.random_actions()


class _ModulePolicy:
    """Asks the module's `act`, and gives its actions the form that the rollout takes."""

    extras: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, trainer: Any, pl_module: Any, rollout: Rollout) -> None:
        self._trainer = trainer
        self._module = pl_module
        self._env_device = device_of(rollout.obs)
        self._obs_nest = fields_of(rollout.envs.single_observation_space, "obs")
        self._action_nest = fields_of(rollout.envs.single_action_space, "action")

    def request(self, obs: Any, is_first: Any) -> None:
        values = leaf_values(self._obs_nest, obs, "obs")
        fields = (field for _, field in named_fields(self._obs_nest, "obs"))
        tensors = (
            v.to(f.dtype, copy=True)
            if torch.is_tensor(v)
            else torch.tensor(v, dtype=f.dtype, device="cpu")
            for v, f in zip(values, fields, strict=True)
        )
        precision = self._trainer.precision_plugin
        obs = transfer(filled(self._obs_nest, tensors), self._module.device)
        obs = precision.convert_input(obs)
        # Under mixed precision the weights are float32, and autocast would only round the actions.
        is_mixed = self._trainer.precision.endswith("mixed")
        with torch.no_grad(), contextlib.nullcontext() if is_mixed else precision.forward_context():
            self._action = self._module.act(obs)

    def wait(self) -> Any:
        nest, device = self._action_nest, self._env_device
        parts = leaf_values(nest, self._action, "action")
        if device is None:
            return filled(nest, (as_array(part, "action") for part in parts))
        pairs = zip(parts, named_fields(nest, "action"), strict=True)
        moved = (torch.as_tensor(a, dtype=f.dtype, device=device) for a, (_, f) in pairs)
        return filled(nest, moved)


class ReplayDataModule:
    """Feeds a LightningModule `steps_per_epoch` batches an epoch, each drawn as its step begins.

    With `length`, batches are sequences, and other options go to `sample_sequences`.
    Each checkpoint gets the buffer in a file beside it, unless `save_buffer` is false.
    """

    trainer: Any

    def __init__(
        self,
        buffer: ReplayBuffer,
        batch_size: int = 256,
        steps_per_epoch: int = 1000,
        *,
        length: int | None = None,
        save_buffer: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        if options and length is None:
            raise ValueError(f"{list(options)} are options of sequences, so they need a length.")
        self.buffer = buffer
        self.batch_size = whole_number(batch_size, "batch_size", 1)
        self.steps_per_epoch = whole_number(steps_per_epoch, "steps_per_epoch", 1)
        self._length = length
        self._options = options
        self._files = BufferFiles(buffer) if save_buffer else None

    def setup(self, stage: str) -> None:
        if self._files and self.trainer:
            self._files.attach(self.trainer.strategy)

    def train_dataloader(self) -> Iterable[Batch]:
        return _Draws(self._draw, self.steps_per_epoch)

    def state_dict(self) -> dict[str, Any]:
        return {STATE_KEY: None} if self._files else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._files and state.get(STATE_KEY) and self.trainer.state.fn == "fit":
            self._files.restore(state[STATE_KEY], self.trainer)

    def _draw(self) -> Batch:
        if self._length is None:
            return self.buffer.sample(self.batch_size)
        return self.buffer.sample_sequences(self.batch_size, self._length, **self._options)


class _Draws:
    """A loader with a length. Lightning reads others one batch ahead, before that step's adds."""

    def __init__(self, draw: Callable[[], Batch], count: int) -> None:
        self._draw = draw
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        return (self._draw() for _ in range(self._count))
