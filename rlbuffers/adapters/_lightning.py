"""The Lightning plugin, without its base classes.

`lightning` and `pytorch_lightning` are two copies of one library whose classes do not mix, so each
has a module that joins these to its own.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium as gym
import torch

from rlbuffers.adapters._buffer_files import STATE_KEY, BufferFiles
from rlbuffers.checks import whole_number
from rlbuffers.envs.rollout import Rollout, episode_charts, seed_for
from rlbuffers.envs.spaces import autoreset_of, fields_of, is_batched
from rlbuffers.envs.tensor_rollout import RandomActions, TensorRollout, device_of
from rlbuffers.envs.vector import AsVectorEnv
from rlbuffers.memory.nest import filled, leaf_values, named_fields
from rlbuffers.memory.transfer import transfer
from rlbuffers.memory.values import as_array
from rlbuffers.ops import check
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer

# By name, since each of the two libraries has classes of its own.
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}


def batches_before_this(trainer: Any) -> int | None:
    """The training batches before the current one, over all epochs; None if that is not known.

    Lightning has no public name for this count, so a release may move it. `global_step` is no
    substitute, since it counts the steps of all optimisers. This is the package's only use of a
    name that Lightning does not document.
    """
    try:
        return trainer.fit_loop.epoch_loop.total_batch_idx
    except AttributeError:
        return None


def logs_after_this_batch(trainer: Any) -> bool:
    """Only then is it worth waiting for the GPU. Without the count of batches it is always true,
    which is slower but misses nothing."""
    every, batches = trainer.log_every_n_steps, batches_before_this(trainer)
    return bool(every) and (batches is None or (batches + 1) % every == 0)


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
        self.buffer, self.env_steps = buffer, 0
        self._rollout: Rollout | TensorRollout = Rollout(envs)
        self._seed = seed
        self._warmup_steps = whole_number(warmup_steps, "warmup_steps", 0)
        self._steps_per_batch = whole_number(steps_per_batch, "steps_per_batch", 1)
        self._nest = fields_of(envs.single_observation_space, "obs")
        self._actions = fields_of(envs.single_action_space, "action")

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not callable(getattr(pl_module, "act", None)):
            raise ValueError(f"{type(pl_module).__name__} needs act(obs) for Collect.")
        # A tuner trains before on_train_start, with all other callbacks taken away.
        kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
        if stage == "fit" and kinds & _TUNERS:
            self._reset_and_warm_up(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._reset_and_warm_up(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        for step in range(self._steps_per_batch):
            action = self._act(trainer, pl_module)
            is_logged = step == 0 and logs_after_this_batch(trainer)
            for name, value in self._step(trainer, action, is_logged).items():  # for monitors
                pl_module.log(name, value, logger=False, prog_bar=name.endswith("return"))

    def state_dict(self) -> dict[str, int]:
        return {"env_steps": self.env_steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.env_steps = state["env_steps"]

    def _reset_and_warm_up(self, trainer: Any) -> None:
        base = int(torch.randint(2**30, (), device="cpu")) if self._seed is None else self._seed
        envs, seed = self._rollout.envs, seed_for(base, trainer.global_rank, self.env_steps)
        self._rollout.reset(seed)
        draw: Callable[[], Any]
        if device := device_of(self._rollout.obs):
            draw, self._device = (
                RandomActions(envs.single_action_space, envs.num_envs, device),
                device,
            )
            if self.buffer.autoreset is None:
                raise ValueError("Collect needs environments on tensors to reset themselves.")
            if isinstance(self._rollout, Rollout):
                self._rollout = TensorRollout(envs, self.buffer, device)
                self._rollout.reset(seed)
        else:
            # EnvPool's own `action_space` is that of one environment.
            actions = gym.vector.utils.batch_space(envs.single_action_space, envs.num_envs)
            actions.seed(seed)
            draw = actions.sample
        self.buffer.end_episodes()
        # A buffer that has begun to evict is as warm as it will get.
        wanted, first = max(self._warmup_steps, 1), self.buffer.stats().get("dropped", 0)
        while (stats := self.buffer.stats())["size"] < wanted and not stats["full"]:
            if stats.get("dropped", 0) - first > max(wanted, 100 * envs.num_envs):
                raise ValueError(
                    'Most steps are dropped. With on_bad_step="raise", add() says why.'
                )
            self._step(trainer, draw(), False)

    def _act(self, trainer: Any, pl_module: Any) -> Any:
        values = leaf_values(self._nest, self._rollout.obs, "obs")
        fields = (field for _, field in named_fields(self._nest, "obs"))
        tensors = (
            v.to(f.dtype, copy=True)
            if torch.is_tensor(v)
            else torch.tensor(v, dtype=f.dtype, device="cpu")
            for v, f in zip(values, fields, strict=True)
        )
        precision = trainer.precision_plugin
        obs = precision.convert_input(transfer(filled(self._nest, tensors), pl_module.device))
        # Under mixed precision the weights are float32, and autocast would only round the actions.
        is_mixed = trainer.precision.endswith("mixed")
        with torch.no_grad(), contextlib.nullcontext() if is_mixed else precision.forward_context():
            action = pl_module.act(obs)
        parts = leaf_values(self._actions, action, "action")
        if isinstance(self._rollout, Rollout):
            return filled(self._actions, (as_array(part, "action") for part in parts))
        kinds = zip(parts, named_fields(self._actions, "action"), strict=True)
        moved = (torch.as_tensor(a, dtype=f.dtype, device=self._device) for a, (_, f) in kinds)
        return filled(self._actions, moved)

    def _step(self, trainer: Any, action: Any, may_wait: bool) -> dict[str, float]:
        if isinstance(rollout := self._rollout, Rollout):
            charts = episode_charts(rollout.step(action))
            rollout.add_to(self.buffer)
        else:
            rollout.send(action)
            rollout.store(rollout.receive())
            charts = rollout.take_charts() if may_wait else {}
        self.env_steps += self._rollout.envs.num_envs * trainer.world_size
        for logger in trainer.loggers if charts else []:
            logger.log_metrics(charts, step=self.env_steps)
        return charts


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
        self.buffer, self.batch_size = buffer, whole_number(batch_size, "batch_size", 1)
        self.steps_per_epoch = whole_number(steps_per_epoch, "steps_per_epoch", 1)
        self._length, self._options = length, options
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
    """Lightning reads a loader that has no length one batch ahead, before that step's adds."""

    def __init__(self, draw: Callable[[], Batch], count: int) -> None:
        self._draw, self._count = draw, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        return (self._draw() for _ in range(self._count))
