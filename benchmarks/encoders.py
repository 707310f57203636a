"""Image encoders on our layers and on torch's, and whole updates: python -m benchmarks.encoders

An encoder takes a forward and a backward pass from bytes, under bfloat16 autocast. torch's layers
are channels-last, with `cudnn.benchmark`. "Compiled" is `torch.compile` in a CUDA graph.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import report, sides
from benchmarks.harness.processes import forbid_fallbacks
from benchmarks.harness.sides import CudaGraph, Side
from benchmarks.training import composed
from rlbuffers.ops import AdaptiveMaxPool, ConvPool, CudnnConv2d, ResidualBlock
from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.run import Run

_STAGES = ((4, 32), (32, 64), (64, 64))  # BTR's channels, in and out
_DRQ_LAYERS = ((9, 2), (32, 1), (32, 1), (32, 1))  # channels in, and stride
_EAGER_FLOAT32 = "capture=false network/conv=torch network.precision=float32 matmul_precision=null"
_UPDATES = {"eager, float32": _EAGER_FLOAT32, "torch's layers": "network/conv=torch", "ours": ""}


class _Scaled(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return (frames / 255).contiguous(memory_format=torch.channels_last)


class _TorchBlock(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def _impala(is_ours: bool) -> nn.Module:
    layers: list[nn.Module] = [] if is_ours else [_Scaled()]
    for ins, outs in _STAGES:
        if is_ours:
            layers.append(ConvPool(ins, outs, input_scale=1 if layers else 1 / 255))
        else:
            layers += [nn.Conv2d(ins, outs, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [(ResidualBlock if is_ours else _TorchBlock)(outs) for _ in range(2)]
    pool = AdaptiveMaxPool if is_ours else nn.AdaptiveMaxPool2d
    return nn.Sequential(*layers, pool(6), nn.ReLU())


def _drq(is_ours: bool) -> nn.Module:
    layers: list[nn.Module] = [] if is_ours else [_Scaled()]
    for ins, stride in _DRQ_LAYERS:
        if is_ours:
            scale = 1 if layers else 1 / 255
            layers.append(CudnnConv2d(ins, 32, 3, stride, activation="relu", input_scale=scale))
        else:
            layers += [nn.Conv2d(ins, 32, 3, stride), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


# Each encoder with the shape of its input.
_ENCODERS = {
    "BTR's encoder": (_impala, (256, 4, 84, 84)),
    "DrQ-v2's encoder": (_drq, (256, 9, 84, 84)),
    "BTR's encoder, on 64x96": (_impala, (32, 4, 64, 96)),
}


def encoders(patience: float = sides.PATIENCE) -> Iterator[dict[str, Any]]:
    makers = {
        (name, f"{'ours' if is_ours else 'torch'}, {mode}"): partial(_encoder, name, is_ours, mode)
        for name in _ENCODERS
        for mode in ("eager", "compiled")
        for is_ours in (False, True)
    }
    with sides.prepared(makers, patience) as races:
        for name, (_, shape) in _ENCODERS.items():
            about = {"kind": "encoder", "name": name, "batch": shape[0], **races.notes(name)}
            yield about | {"figures": races.microseconds(name, seconds=0.05)}


def updates(experiment: str, patience: float = sides.PATIENCE) -> Iterator[dict[str, Any]]:
    """A draw, an update and any priorities, as in that experiment, at the papers' batch size."""
    chosen = [f"experiment={experiment}", "batch_size=256"]
    makers = {
        (experiment, side): partial(_update, [*chosen, *more.split()])
        for side, more in _UPDATES.items()
    }
    with sides.prepared(makers, patience) as races:
        about = {"kind": "whole-update", "name": experiment, **races.notes(experiment)}
        yield about | {"figures": races.microseconds(experiment, seconds=0.1)}


def _encoder(name: str, is_ours: bool, mode: str) -> Side:
    torch.backends.cudnn.benchmark = True
    build, shape = _ENCODERS[name]
    model = build(is_ours).to("cuda", memory_format=torch.channels_last)  # type: ignore[call-overload]
    frames = torch.randint(256, shape, dtype=torch.uint8, device="cuda")

    def forward() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return model(frames)

    grad = torch.randn_like(forward())
    call = torch.compile(forward, fullgraph=True) if mode == "compiled" else forward
    leaves = list(model.parameters())

    def step() -> None:
        torch.autograd.grad(call(), leaves, grad)

    return _repeated(CudaGraph(step) if mode == "compiled" else step, warm_up=3)


def _update(overrides: list[str]) -> Side:
    forbid_fallbacks()
    short = ["learning_starts=4096", "log_every=4096", "buffer.capacity=65536", "eval.num_envs=1"]
    config = checked_config(resolved(composed([*overrides, *short])))
    stack = contextlib.ExitStack()  # it stays open for as long as the side's process lives
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    run = Run(config, folder, torch.device("cuda", 0), stack)
    run.start()
    run.advance()

    def update(kept: Any = stack) -> None:
        run.learner.update()

    return _repeated(update, warm_up=110)  # past compiling, and the audit of the hundredth replay


def _repeated(step: Callable[[], None], warm_up: int) -> Side:
    def run(count: int) -> int:
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return count

    return sides.warmed_up(run, warm_up)


if __name__ == "__main__":
    patience = sides.command_line(__doc__).patience
    report.show(encoders(patience))
    for experiment in ("atari_btr", "cheetah_drqv2"):
        report.show(updates(experiment, patience))
