"""`storage="disk"` has the host's kernels, so these are the tests of what it adds."""

import errno
import gc
import itertools
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlbuffers import Field, Hindsight, Prioritized, Recorder, ReplayBuffer
from rlbuffers.replay.store import disk
from tests.replay.conftest import SCALARS
from tests.replay.support.helpers import assert_same_batch, transitions
from tests.replay.support.world import COMPRESSED, GOALS, LAYOUTS, Screen
from tests.replay.test_compression import held_frames, noise, show

pytestmark = pytest.mark.filterwarnings("ignore:In .* steps, obs was not")

KINDS = {
    "nested": lambda: {"fields": LAYOUTS["nested"], "sampler": Prioritized()},
    "compressed": lambda: {"fields": COMPRESSED["mixed"]},
    "goals": lambda: {"fields": GOALS, "n_step": 1, "relabel": Hindsight(lambda a, d: a[:, 0])},
}


def on_disk(folder, capacity=1000, compress=False, **options):
    fields = {"obs": Field((7056,), "uint8", compress=compress), "action": Field((), "int64")}
    return ReplayBuffer(capacity, fields, device="cpu", storage="disk", directory=folder, **options)


def open_files(folder):
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    return [link for link in links if os.readlink(link).startswith(str(folder))]


@pytest.mark.parametrize("kind", KINDS)
def test_batches_equal_those_of_the_host(kind, tmp_path, monkeypatch):
    for seed, file_system in enumerate([0xEF53, 0] * 3):  # ext4, and one that is not known
        monkeypatch.setattr(disk, "_file_system", lambda _, found=file_system: found)
        host = Screen("host", seed=seed, **KINDS[kind]())
        ours = Screen("disk", seed=seed, directory=tmp_path, **KINDS[kind]())
        assert_same_batch(*(world.run(40).buffer.sample(50) for world in (ours, host)))
        if kind != "goals":
            assert_same_batch(*(world.buffer.sample_sequences(9, 2) for world in (ours, host)))
        assert_same_batch(ours.contents(), host.contents())


def test_every_row_that_a_batch_reads_is_requested_first(tmp_path, monkeypatch):
    fields = {"obs": Field((2, 8192), "uint8", stack=2), "action": Field((8192,), "uint8")}
    buffer = ReplayBuffer(20, fields, n_step=5, device="cpu", storage="disk", directory=tmp_path)
    frames = noise(25, 8192)
    for t in range(23):  # the step with the key 17 has its next_obs past the ring's end
        buffer.add(frames[t : t + 2], frames[0], 0, frames[t + 1 : t + 3], False, False)
    start, rows = buffer._storage.engine.arena.data_ptr(), set()

    def note(address, nbytes, advice):
        rows.update((np.arange(address, address + nbytes) - start) // 16384)

    monkeypatch.setattr(disk, "_madvise", note)
    buffer.get([17])
    assert rows == {15, 16, 17, 0, 1}


@pytest.mark.parametrize("compress", [False, True])
def test_the_file_has_no_name_and_goes_with_the_buffer(tmp_path, compress):
    show(buffer := on_disk(tmp_path / "new", compress=compress), noise(50))
    batch = buffer.sample(2)
    assert open_files(tmp_path)
    assert not list((tmp_path / "new").iterdir())
    gc.disable()
    try:
        buffer.close()
        assert not open_files(tmp_path)
    finally:
        gc.enable()
    assert batch.obs.any()


@pytest.mark.parametrize("compress", [False, True])
def test_it_needs_no_memory_for_its_rows_when_it_is_made_loaded_or_taken_from(
    tmp_path, monkeypatch, free_memory, compress
):
    free_memory(10**6)
    monkeypatch.setattr("rlbuffers.replay.store.rows._SPARE_BYTES", 0)
    show(buffer := on_disk(tmp_path, compress=compress), frames := noise(300))
    buffer.save(path := tmp_path / "saved")
    (taker := on_disk(tmp_path, 500)).add_from(path)
    loaded = ReplayBuffer.load(path, "cpu", "disk", directory=tmp_path)
    for other in (taker, loaded, pickle.loads(pickle.dumps(buffer))):
        assert (other.storage, other.directory) == ("disk", str(tmp_path))
        np.testing.assert_array_equal(held_frames(other), frames[1:])


def test_a_buffer_larger_than_the_disk_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(OSError, match=r"needs 7\.1 MB more in .*, but 1\.0 MB is free"):
        on_disk(tmp_path)


def test_when_compressed_frames_fill_the_disk_add_raises_and_changes_nothing(tmp_path, monkeypatch):
    show(buffer := on_disk(tmp_path, compress=True), (frames := noise(500))[:9])
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        with pytest.raises(OSError, match="is free") as caught:
            show(buffer, frames[8:])
    assert caught.value.errno == errno.ENOSPC
    show(buffer, frames[len(buffer) :])
    np.testing.assert_array_equal(held_frames(buffer), frames[1:])


def test_a_write_that_fails_is_made_by_the_next_call(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    show(buffer := on_disk(tmp_path), (frames := noise(4))[:3])
    with monkeypatch.context() as full:
        full.setattr(os, "pwrite", fail)
        for call in (lambda: show(buffer, frames[2:]), lambda: buffer.sample(1)):
            with pytest.raises(OSError, match="No space"):
                call()
    np.testing.assert_array_equal(held_frames(buffer), frames[1:])


def test_a_write_that_fails_within_an_episode_is_not_lost(tmp_path, monkeypatch):
    failures, pwrite = iter([False, True]), os.pwrite

    def fail_once(*arguments):
        if next(failures, False):
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", fail_once)
    buffer, frames = on_disk(tmp_path), noise(200)
    with pytest.raises(OSError, match="No space"):
        buffer.add_episode(frames, *np.zeros((2, 199), int), None, True, False)
    assert 0 < len(buffer) < 199
    np.testing.assert_array_equal(held_frames(buffer), frames[1 : len(buffer) + 1])


@pytest.fixture
def copy_on_write(monkeypatch):
    monkeypatch.setattr(disk, "_file_system", lambda directory: 0x9123683E)  # Btrfs


@pytest.mark.usefixtures("copy_on_write")
@pytest.mark.parametrize("compress", [False, True])
def test_nothing_is_written_through_a_mapping_where_that_could_kill(
    tmp_path, monkeypatch, compress
):
    fields = {**SCALARS, "obs": Field((7056,), "uint8", compress=compress)}
    fields["note"] = Field((), "int32")
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: len(data))  # all else would show
    buffer = ReplayBuffer(9, fields, device="cpu", storage="disk", directory=tmp_path)
    source, frames = ReplayBuffer(9, fields, device="cpu"), noise(2)
    for each in (source, buffer):
        each.add(frames[0], 1, 0, frames[1], False, False, note=1)
    buffer.load_state_dict(source.state_dict())
    buffer.add_from(source)
    buffer.update(buffer.keys(), note=[2, 3])
    assert not any(any(file.read_bytes()) for file in open_files(tmp_path))


def fill_the_disk(patch, after=0):
    """As a copy-on-write file system does it: blocks that were set aside cannot be written."""
    calls, pwrite = itertools.count(), os.pwrite

    def write(*arguments):
        if next(calls) >= after:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(*arguments)

    patch.setattr(os, "pwrite", write)


@pytest.mark.usefixtures("copy_on_write")
@pytest.mark.parametrize("after", [0, 1])
def test_compressed_frames_on_a_full_disk_raise_and_are_written_later(tmp_path, monkeypatch, after):
    show(buffer := on_disk(tmp_path, compress=True), (frames := noise(4))[:3])
    with monkeypatch.context() as full:
        fill_the_disk(full, after)
        with pytest.raises(OSError, match=f"No space.*Make room in {tmp_path}"):
            show(buffer, frames[2:])
    np.testing.assert_array_equal(held_frames(buffer), frames[1:])


@pytest.mark.usefixtures("copy_on_write")
@pytest.mark.parametrize("compress", [False, True])
def test_an_update_on_a_full_disk_raises_and_is_made_whole_later(tmp_path, monkeypatch, compress):
    fields = {**SCALARS, "obs": Field((), "float32", compress=compress), "note": Field((), "int32")}
    buffer = ReplayBuffer(9, fields, device="cpu", storage="disk", directory=tmp_path)
    for t in range(3):
        buffer.add(t, t, 0, t + 1, False, False, note=0)
    keys, notes = buffer.keys(), torch.tensor([5, 6, 7, 8], dtype=torch.int32)
    with monkeypatch.context() as full:
        fill_the_disk(full, after=1)
        with pytest.raises(OSError, match="No space"):
            buffer.update([*keys.tolist(), int(keys[0])], note=notes, reward=[1, 2, 3, 4])
    notes.zero_()
    found = transitions(buffer)
    assert (found.note, found.reward, found.action) == ([8, 6, 7], [4, 2, 3], [0, 1, 2])


@pytest.mark.usefixtures("copy_on_write")
@pytest.mark.parametrize("cause", ["a write fails", "the files cannot grow"])
def test_a_chunk_that_meets_a_full_disk_is_stored_once(tmp_path, monkeypatch, cause):
    buffer = on_disk(tmp_path, compress=True)
    show(recorder := Recorder(buffer.fields), frames := noise(200))
    chunk, sizes = recorder.take(), iter([10**6])
    with monkeypatch.context() as full:
        if cause == "a write fails":
            fill_the_disk(full, after=5)
        else:
            full.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(sizes, 0)))
        with pytest.raises(OSError):
            buffer.extend(chunk)
    buffer.extend(chunk)
    np.testing.assert_array_equal(held_frames(buffer), frames[1:])
