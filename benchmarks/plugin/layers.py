"""An eager training step before and after `replace_layers`.

A step is a forward pass, a backward pass and Adam, at torch's default settings. All figures are
microseconds. A first step is timed in a new process, whose plan and kernel caches are warm.
"""

import copy
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.timing import Figure, race
from rlbuffers.ops import replace_layers

Case = tuple[nn.Module, Tensor]  # a classifier, and a batch for it

_CLASSES = 6
_SIDES = ("torch", "ours")


def _nature_cnn(batch: int) -> Case:
    model = nn.Sequential()
    for shape in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        model.extend([nn.Conv2d(*shape), nn.ReLU()])
    model.extend([nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, _CLASSES)])
    return model, torch.rand(batch, 4, 84, 84)


def _four_convolutions(batch: int) -> Case:
    model = nn.Sequential()
    for channels, stride in ((9, 2), (32, 1), (32, 1), (32, 1)):
        model.extend([nn.Conv2d(channels, 32, 3, stride), nn.ReLU()])
    model.extend([nn.Flatten(), nn.Linear(32 * 35 * 35, _CLASSES)])
    return model, torch.rand(batch, 9, 84, 84)


def _conv_norm(channels: int, filters: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


class _BasicBlock(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        self.first = _conv_norm(channels, filters, 3, stride)
        self.second = _conv_norm(filters, filters, 3, 1)
        self.skip = nn.Identity() if stride == 1 else _conv_norm(channels, filters, 1, stride)

    def forward(self, input: Tensor) -> Tensor:
        return (self.second(self.first(input).relu_()) + self.skip(input)).relu_()


def _resnet18(batch: int) -> Case:
    model = nn.Sequential(_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    for channels, filters in ((64, 64), (64, 128), (128, 256), (256, 512)):
        model.extend([_BasicBlock(channels, filters), _BasicBlock(filters, filters)])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, _CLASSES)])
    return model, torch.rand(batch, 3, 224, 224)


def _table(batch: int) -> Case:
    layers = nn.Embedding(500, 32), nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, _CLASSES)
    return nn.Sequential(*layers), torch.randint(500, (batch,))


CASES: dict[str, Callable[[], Case]] = {
    "Nature CNN, batch 32": partial(_nature_cnn, 32),
    "Nature CNN, batch 512": partial(_nature_cnn, 512),
    "four 3x3 convolutions, batch 64": partial(_four_convolutions, 64),
    "ResNet-18, batch 32": partial(_resnet18, 32),
    "a table and two linear layers, batch 256": partial(_table, 256),
}


def eager_layers() -> Iterator[dict[str, Any]]:
    """A record of the kind "layers" for each case, and then one of "first-step"."""
    yield from _later_steps()  # which also fills the caches
    yield from _first_steps()


def _later_steps() -> Iterator[dict[str, Any]]:
    for name, make in CASES.items():
        model, input = make()
        models = {"torch": model, "ours": replace_layers(copy.deepcopy(model))}
        steps = {side: _training_step(model, input) for side, model in models.items()}
        torch.testing.assert_close(steps["ours"](), steps["torch"](), rtol=1e-2, atol=0)
        yield {"kind": "layers", "name": name, "figures": race(steps, seconds=0.8, rounds=40)}


def _first_steps() -> Iterator[dict[str, Any]]:
    # Starting takes far longer than the step, so all start together and then take turns.
    processes = {(name, side): _start_process(name, side) for name in CASES for side in _SIDES}
    for process in processes.values():
        process.stdout.readline()
    for name in CASES:
        figures = {side: _let_step(processes[name, side]) for side in _SIDES}
        yield {"kind": "first-step", "name": name, "figures": figures}


def _training_step(model: nn.Module, input: Tensor) -> Callable[[], Tensor]:
    model, input = model.cuda(), input.cuda()
    target = torch.arange(len(input), device="cuda") % _CLASSES
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(input), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _start_process(name: str, side: str) -> Any:
    command = [sys.executable, "-m", "benchmarks.plugin.layers", name, side]
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root)


def _let_step(process: subprocess.Popen[bytes]) -> Figure:
    output, _ = process.communicate(b"\n")
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Figure.of([float(output)])


def _time_first_step(name: str, side: str) -> None:
    model, input = CASES[name]()
    step = _training_step(model, input)
    torch.cuda.synchronize()
    print("ready", flush=True)
    sys.stdin.readline()
    start = time.perf_counter()
    if side == "ours":
        replace_layers(model)
    step().item()
    print(1e6 * (time.perf_counter() - start))


if __name__ == "__main__":
    _time_first_step(*sys.argv[1:])
