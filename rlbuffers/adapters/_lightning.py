"""The Lightning plugin, without its base classes.

`lightning` and `pytorch_lightning` are two copies of one library whose classes do not mix, so each
has a module that joins these to its own.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch.utils import _pytree as pytree

from rlbuffers.adapters._rollout import Rollout
from rlbuffers.memory.field import whole_number
from rlbuffers.memory.nest import filled, leaf_values, named_fields
from rlbuffers.memory.transfer import transfer
from rlbuffers.memory.values import from_stored, to_stored
from rlbuffers.ops import check
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.spaces import autoreset_of, fields_of


class CheckIndices:
    """Raises a bad index that a GPU has recorded, before the trainer logs, saves or ends."""

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        every = trainer.log_every_n_steps
        if every and (trainer.fit_loop.epoch_loop.total_batch_idx + 1) % every == 0:
            check()

    def _check(self, *_: Any, **__: Any) -> None:
        check()

    on_save_checkpoint = on_train_epoch_end = on_train_end = _check
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _check
