import dataclasses
import gc
import importlib.util
import multiprocessing
import os

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"

# Many of Ray's functions would otherwise start a Ray, and that one would not stay on loopback.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

# Test tensors are small, and a thread pool stalls them when test workers share the cores.
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    gc.freeze()  # all is imported now, and need not be walked at each collection
    gc.set_threshold(20_000)
    multiprocessing.set_start_method(None, force=True)  # importing TorchRL made it "spawn"
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def torchs_defaults(monkeypatch):
    """Seeding an SB3 model on a GPU changes this for the whole process."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)


@pytest.fixture
def without_tf32(monkeypatch):
    """Convolutions may use it by default, and only some plans do. Adam makes much of that."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def validating(monkeypatch):
    """torch's default, which importing TorchRL turns off."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


class Compiler:
    """Stands for Inductor, and counts its calls. Until `compile` is set, it compiles nothing."""

    count = 0

    def compile(self, function, tensors):
        return function

    def __call__(self, function, tensors):
        self.count += 1
        return self.compile(function, tensors)


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr("rlbuffers.graphs.compiling.segment.compile_operators", new := Compiler())
    return new


@pytest.fixture
def free_memory(monkeypatch):
    """Sets the host's. That also spares each new buffer the milliseconds of finding it out."""

    def set_to(nbytes):
        monkeypatch.setattr("rlbuffers.memory.free.free_host_bytes", lambda: nbytes)

    return set_to


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Tests leave the user's plan cache and Minari datasets alone."""
    for name in ("RLBUFFERS_CACHE_DIR", "MINARI_DATASETS_PATH"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Spares Triton's interpreter work that has no effect, which is most of its time.

    It patches its language again at every call within a kernel, builds a table of types for every
    result, and works out overflow checks that it then drops.
    """
    if torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **named):
        patched.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh

    convert, known = interpreter._get_np_dtype, {}

    def convert_once(kind):
        if kind.name not in known:
            known[kind.name] = convert(kind)
        return known[kind.name]

    interpreter._get_np_dtype = convert_once
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
