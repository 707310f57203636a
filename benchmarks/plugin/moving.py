"""`transfer` and `Arena` against a non-blocking `.to()` of each tensor, in microseconds."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.timing import race
from rlbuffers import Arena, Field, transfer

_DTYPES = (torch.float32, torch.int64, torch.float16, torch.uint8)


def _small(count: int) -> dict[str, Tensor]:
    return {f"{i}": torch.randint(99, (32, 8)).to(_DTYPES[i % 4]) for i in range(count)}


def _images(pinned: bool) -> dict[str, Tensor]:
    batch = {"images": torch.rand(256, 3, 224, 224), "labels": torch.randint(99, (256,))}
    return {name: tensor.pin_memory() if pinned else tensor for name, tensor in batch.items()}


CASES: dict[str, Callable[[], dict[str, Tensor]]] = {
    "2 small": lambda: _small(2),
    "8 small": lambda: _small(8),
    "32 small": lambda: _small(32),
    "154 MB, pageable": lambda: _images(pinned=False),
    "154 MB, pinned": lambda: _images(pinned=True),
}


def moving() -> Iterator[dict[str, Any]]:
    for name, make in CASES.items():
        tensors = make()
        calls = _calls(tensors)
        for call in calls.values():
            torch.testing.assert_close(call(), tensors, rtol=0, atol=0, check_device=False)
        yield {"kind": "moving", "name": name, "figures": race(calls, seconds=0.2, rounds=8)}


def _calls(tensors: dict[str, Tensor]) -> dict[str, Callable[[], dict[str, Tensor]]]:
    device = torch.device("cuda")
    arena = Arena({name: Field(tensor.shape, tensor.dtype) for name, tensor in tensors.items()})

    def through_the_arena() -> dict[str, Tensor]:
        for name, tensor in tensors.items():
            arena[name] = tensor
        moved = arena.to(device)
        return {name: moved[name] for name in tensors}

    return {
        "torch": lambda: {name: t.to(device, non_blocking=True) for name, t in tensors.items()},
        "transfer": lambda: transfer(tensors, device),
        "Arena": through_the_arena,
    }
