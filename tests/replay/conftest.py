import contextlib
from unittest import mock

import pytest
import torch

from rlbuffers import Field, ReplayBuffer
from rlbuffers.replay.store import on_gpu
from rlbuffers.replay.store.rows import PinnedRows

GPU = pytest.mark.gpu

# "interpreted" is the GPU storage with its Triton kernels run on the CPU. "staged" is host storage
# with batches on a GPU.
STORAGES = [
    "host",
    *([] if torch.cuda.is_available() else ["interpreted"]),
    *(pytest.param(name, marks=GPU) for name in ("pinned", "device", "staged")),
]

SCALARS = {"obs": Field((), "float32"), "action": Field((), "int64")}


@contextlib.contextmanager
def storage_options(storage):
    """The arguments that give a buffer this storage."""
    if storage != "interpreted":
        device = "cpu" if storage in ("host", "disk") else "cuda"
        yield {"storage": "host" if storage == "staged" else storage, "device": device}
        return

    def interpreted(name, codec, directory, faults):
        return on_gpu(PinnedRows(codec.spec.device), codec, faults)

    with mock.patch("rlbuffers.replay.buffer.open_storage", interpreted):
        yield {"device": "cpu"}


def build(storage, capacity=64, fields=SCALARS, **options):
    with storage_options(storage) as placed:
        return ReplayBuffer(capacity, fields, **{"seed": 0, "gamma": 0.5, **placed, **options})


@pytest.fixture(params=STORAGES)
def storage(request):
    return request.param


@pytest.fixture
def make_buffer(storage):
    return lambda *arguments, **options: build(storage, *arguments, **options)


@pytest.fixture(autouse=True)
def few_programs_plan_for_themselves(monkeypatch):
    """In the interpreter, each that does takes as long as the whole plan."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("rlbuffers.replay.store.gpu.ONE_LAUNCH_PROGRAMS", 3)
