"""Sizes that cannot be, and kernel caches that cannot be used."""

import os
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest

from rlbuffers import Field, ReplayBuffer
from rlbuffers.replay.snapshot import header
from tests.replay.conftest import SCALARS, build
from tests.replay.support.helpers import play, transitions


def test_buffers_that_fit_one_by_one_but_not_together_are_warned_of(monkeypatch, free_memory):
    def frames():
        return build("host", 14_000, SCALARS | {"obs": Field((10_000,), "uint8")})

    monkeypatch.setattr("rlbuffers.replay.store.cpu._live", weakref.WeakValueDictionary())
    free_memory(240_000_000)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        frames().close()
        first = frames()
    with pytest.warns(RuntimeWarning, match=r"That is 281.\d MB, and 240.0 MB is free"):
        frames()
    first.close()


@pytest.mark.parametrize("size", [10**12, 10**400], ids=["12", "400"])
def test_an_absurd_batch_is_refused_with_both_sizes(make_buffer, size):
    play(buffer := make_buffer(), [1, 2])
    for draw in (buffer.sample, lambda size: buffer.sample_sequences(size, 2)):
        with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB of .* is free"):
            draw(size)
    assert len(buffer.sample(2).obs) == 2


@pytest.mark.parametrize("capacity", [10**18, 10**400], ids=["18", "400"])
def test_a_snapshot_with_an_absurd_capacity_is_refused(tmp_path, monkeypatch, capacity):
    encode, claim = header.encode, b'"capacity": %d' % capacity
    monkeypatch.setattr(header, "encode", lambda *a: encode(*a).replace(b'"capacity": 64', claim))
    build("host").save(tmp_path / "b")
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB of .* is free"):
        ReplayBuffer.load(tmp_path / "b", "cpu")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    play(buffer := build("host"), [1, 2])
    buffer.save("~/b.rlbuffer")
    buffer.restore("~/b.rlbuffer")
    assert (tmp_path / "b.rlbuffer").is_file()
    assert buffer.add_from("~/b.rlbuffer") == len(ReplayBuffer.load("~/b.rlbuffer")) == 2


def test_a_stacked_field_may_be_empty(make_buffer):
    buffer = make_buffer(fields=SCALARS | {"obs": Field((2, 0), "uint8", stack=2)})
    buffer.add(np.zeros((2, 0)), 3, 1, np.zeros((2, 0)), False, False)
    assert (transitions(buffer).action, buffer.sample(1).obs.shape) == ([3], (1, 2, 0))


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    code = "from rlbuffers.replay import jit; print(jit.kernel(lambda: 1.0)())"  # it has no file
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache")}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "1.0\n", done.stderr
