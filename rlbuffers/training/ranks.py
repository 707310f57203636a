"""Many processes: averaging gradients, agreeing on decisions, and ending when one is lost."""

import os
import sys
import threading
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from rlbuffers.ops.torch_internals import foreach_copy


def broadcast_weights(agent: nn.Module) -> None:
    state = agent.state_dict()
    for tensor in state.values():
        if isinstance(tensor, torch.Tensor):
            dist.broadcast(tensor, 0)
    agent.load_state_dict(state)  # some of it may be kept in Python, as a `Delay`'s count is


def average_gradients(optimizers: Iterable[Optimizer]) -> None:
    """Hooks each optimiser, so that it averages its gradients over the ranks before each step.

    That is one all-reduce for each step, which a CUDA graph can record. `gradient_step` makes
    another before it clips.
    """

    def average(optimizer: Optimizer, *_: Any) -> None:
        groups = optimizer.param_groups
        grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        if grads:
            flat = torch.cat([grad.reshape(-1) for grad in grads])
            dist.all_reduce(flat)
            parts = flat.div_(dist.get_world_size()).split([grad.numel() for grad in grads])
            foreach_copy(grads, [p.view_as(g) for p, g in zip(parts, grads, strict=True)])

    for optimizer in optimizers:
        optimizer.register_step_pre_hook(average)
        optimizer.average_gradients = average  # type: ignore[attr-defined]


class Ranks:
    """Exchanges small values between the ranks, over the CPU. With one process it does nothing."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._group: Any = None
        self._finished = threading.Event()
        self._watchdog: threading.Thread | None = None

    def connect(self, timeout: float) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        heartbeat = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        self._watchdog = threading.Thread(target=self._watch, args=(heartbeat,), daemon=True)
        self._watchdog.start()

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, in the order of the ranks."""
        if self._group is None:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    def leave(self) -> None:
        """Waits until all ranks have finished, so that none takes another's exit for a crash."""
        self._finished.set()
        if self._watchdog:
            self._watchdog.join()

    def _watch(self, heartbeat: Any) -> None:
        # A collective inside a CUDA graph has no timeout, so a lost rank would hang the others.
        try:
            while True:
                finished = torch.tensor([int(self._finished.is_set())], device="cpu")
                dist.all_reduce(finished, group=heartbeat)
                if finished.item() == self.size:
                    return
                time.sleep(0.5)
        except RuntimeError as error:
            print(f"Rank {self.rank} has lost another rank, and ends: {error}", file=sys.stderr)
            time.sleep(1)  # the main thread may be reporting the cause
            os._exit(1)
