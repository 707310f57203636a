"""At every line of a call, a signal comes, whose handler raises, or uses the buffer."""

import collections
import functools
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import rlbuffers
from rlbuffers import Field, Prioritized, Recorder, ReplayBuffer
from rlbuffers.replay.snapshot import contents as sections
from tests.replay.conftest import GPU, build
from tests.replay.support.helpers import assert_same_batch, play

PACKAGE = str(Path(rlbuffers.__file__).parent)
FIELDS = {
    "obs": Field((2,), "float32", stack=2),
    "action": Field((), "int64"),
    "pair": (Field((), "float32"), Field((), "int64")),
}
ON_DISK = {}


@pytest.fixture(autouse=True)
def room(free_memory):
    free_memory(10**9)


@pytest.fixture(autouse=True)
def own_handlers():
    earlier = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGINT)}
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in earlier.items():
        signal.signal(number, handler)


def steps(t):
    """One for each entry of `t`."""
    obs = np.stack([t, t + 1], axis=1)
    flags = {"terminated": t % 5 == 4, "truncated": t < 0}
    return {"obs": obs, "action": t, "reward": t, "next_obs": obs + 1, **flags, "pair": (t, t)}


def filled(storage, count, **options):
    options |= ON_DISK if storage == "disk" else {}
    buffer = build(storage, 20, FIELDS, num_envs=2, sampler=Prioritized(), **options)
    for t in range(count):
        buffer.add(**steps(np.array([t, t + 101])))
    return buffer


def calls(folder):
    other = filled("host", 4, n_step=2)
    other.sampler.beta = 0.9
    other.update_priorities(other.keys(), np.arange(8.0))
    other.save(folder / "other")
    keys = torch.tensor([2, 3, 4, 5, 14, 15, 16])
    recorder = Recorder(FIELDS, num_envs=2)
    for t in range(3):
        recorder.add(**steps(np.array([t + 30, t + 63])))
    chunk = recorder.take()
    return {
        "add": lambda buffer: buffer.add(**steps(np.array([7, 50]))),
        "update_priorities": lambda buffer: buffer.update_priorities(keys, keys + 2.0),
        "save": lambda buffer: buffer.save(folder / "saved"),
        "restore": lambda buffer: buffer.restore(folder / "other"),
        "update": lambda buffer: buffer.update(keys, pair=(-keys, -keys)),
        "n_step": lambda buffer: setattr(buffer, "n_step", 3),
        "add_episode": lambda buffer: buffer.add_episode(**steps(np.arange(5))),
        "add_from": lambda buffer: buffer.add_from(other),
        "end_episodes": lambda buffer: buffer.end_episodes(),
        "clear": lambda buffer: buffer.clear(),
        "extend": lambda buffer: buffer.extend(chunk),
    }


def traced(call, at_line):
    """Calls `at_line` before each line of ours, apart from those that the interpreter runs."""

    def on_line(frame, event, argument):
        if event == "line":
            at_line((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    def on_call(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        while (frame := frame.f_back) is not None:
            if "triton" in frame.f_code.co_filename or frame.f_code is traced.__code__:
                return on_line if frame.f_code is traced.__code__ else None

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        call()
    finally:
        sys.settrace(earlier)


def contents(buffer):
    return buffer.state_dict()["snapshot"].numpy().tobytes()


@functools.cache
def on_the_host():
    return filled("host", 0)


def assert_draws_as_its_snapshot(buffer):
    """The snapshot has the host's index. This shows that the GPU's copy and the tree agree."""
    loaded = on_the_host()
    loaded.load_state_dict(buffer.state_dict())
    if len(loaded):
        assert_same_batch(buffer.sample(9), loaded.sample(9), ("weight", "reward", "discount"))


@pytest.mark.parametrize("held", [0, 7], ids=["cold", "warm"])
@pytest.mark.parametrize(
    "name",
    [
        *("add", "end_episodes", "update_priorities", "n_step", "save", "restore", "update"),
        *("add_episode", "add_from", "clear", "extend", "long extend"),
    ],
)
def test_a_handler_finds_and_leaves_the_buffer_before_or_after(
    storage, name, held, tmp_path, monkeypatch
):
    signal_at_every_line(storage, name, held, tmp_path, monkeypatch)


def signal_at_every_line(storage, name, held, tmp_path, monkeypatch):
    if name == "update_priorities" and held and storage not in ("host", "staged", "disk"):
        for module in ("store.gpu", "draw.gpu.priorities"):  # so that it takes several launches
            monkeypatch.setattr(f"rlbuffers.replay.{module}.ONE_PROGRAM", 2)
    if name == "long extend":  # it takes several journals
        monkeypatch.setattr("rlbuffers.replay.store.engine.journal_steps", lambda spec: 2)
        name = "extend"
    monkeypatch.setattr("rlbuffers.replay.write.datasets.trajectory.bulk_steps", lambda schema: 2)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    call, warm = calls(tmp_path)[name], filled(storage, held)
    state, before = warm.state_dict(), contents(warm)
    call(warm)
    after, sizes = contents(warm), {len(warm), len(filled("host", held))}
    needs_steps = name in ("update", "update_priorities", "end_episodes", "clear")
    assert (before == after) == (name == "save" or (needs_steps and not held))

    def fresh():
        if not held and storage != "interpreted":
            return filled(storage, 0)
        with monkeypatch.context() as same_keys:  # so that snapshots can be compared by their bytes
            same_keys.setattr("rlbuffers.replay.layout.index.Index.skip_laps", lambda *_: None)
            warm.load_state_dict(state)
        return warm

    visits = collections.Counter()
    traced(functools.partial(call, fresh()), lambda line: visits.update([line]))
    assert len(visits) > 20
    choose = random.Random(0)
    points = [(line, choose.randrange(count)) for line, count in visits.items()]
    if storage == "interpreted":  # where a kernel takes a thousand times as long
        points = choose.sample(points, 3)
    elif storage != "host" and name not in ("add", "update_priorities", "save", "restore"):
        points = choose.sample(points, 20)

    def use(buffer):
        try:
            assert len(buffer) in sizes
            assert contents(buffer) in (before, after)
        except RuntimeError as error:
            assert "in the middle of" in str(error)
            assert name == "save"

    def interrupt(buffer):
        raise KeyboardInterrupt

    for chosen, handler in [(set(points), use), *(({point}, interrupt) for point in points)]:
        buffer, seen = fresh(), collections.Counter()

        def at_line(line, chosen=chosen, handler=handler, buffer=buffer, seen=seen):
            if (line, seen[line]) in chosen:
                signal.raise_signal(signal.SIGUSR1)
            seen[line] += 1

        signal.signal(signal.SIGUSR1, lambda *_, handler=handler, buffer=buffer: handler(buffer))
        try:
            traced(functools.partial(call, buffer), at_line)
            assert handler is use or not any(seen[line] > n for line, n in chosen), "it was lost"
            assert contents(buffer) == after, chosen
        except KeyboardInterrupt:
            assert contents(buffer) in (before, after), chosen
        if (saved := tmp_path / "saved").exists():
            assert len(ReplayBuffer.load(saved, "cpu")) in sizes
        assert_draws_as_its_snapshot(buffer)


@pytest.mark.parametrize("name", ["add", "restore", "add_episode", "extend"])
@pytest.mark.parametrize("storage", ["host", "disk", pytest.param("pinned", marks=GPU)])
def test_so_it_does_with_compressed_frames_or_a_disk(storage, name, tmp_path, monkeypatch):
    if storage == "disk":
        monkeypatch.setitem(ON_DISK, "directory", tmp_path)
    else:
        monkeypatch.setitem(FIELDS, "obs", Field((2,), "float32", stack=2, compress=True))
    signal_at_every_line(storage, name, 7, tmp_path, monkeypatch)


def test_no_number_of_ctrl_cs_cuts_a_restore_short(tmp_path, monkeypatch):
    buffer, restore, rebuild = filled("host", 7), calls(tmp_path)["restore"], sections.rebuild

    def interrupted(*arguments):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
        rebuild(*arguments)

    monkeypatch.setattr(sections, "rebuild", interrupted)
    monkeypatch.setattr("rlbuffers.replay.layout.index.Index.skip_laps", lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        restore(buffer)
    assert buffer._guard.engine.pending is None
    assert (contents(buffer), buffer.sampler.beta) == ((tmp_path / "other").read_bytes(), 0.9)


def test_ctrl_c_stops_the_check_of_a_dataset_at_once():
    buffer, reads = build("host"), []

    class InAFile:
        chunks, shape, dtype = None, (4,), np.dtype("float32")

        def __len__(self):
            return 4

        def __getitem__(self, rows):
            signal.raise_signal(signal.SIGINT)
            reads.append(rows)

    with pytest.raises(KeyboardInterrupt):
        buffer.add_episode(InAFile(), [0] * 3, [0] * 3, None, True, False)
    assert (reads, len(buffer)) == ([], 0)


@pytest.mark.parametrize("inner", ["save", "add", "close"])
def test_a_call_that_cannot_run_within_a_save_says_so(tmp_path, monkeypatch, inner):
    buffer, known = filled("host", 7), calls(tmp_path) | {"close": ReplayBuffer.close}
    before = contents(buffer)
    monkeypatch.setattr(os, "fsync", lambda descriptor: known[inner](buffer))
    with pytest.raises(RuntimeError, match=rf"{inner}\(\) was called in the middle of .* save"):
        known["save"](buffer)
    assert contents(buffer) == before
    assert [path.name for path in tmp_path.iterdir()] == ["other"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_can_close_while_a_thread_of_its_parent_is_in_a_call():
    buffer, inside, done = build("host"), threading.Event(), threading.Event()

    class Slow:
        def __array__(self, *arguments, **options):
            inside.set()
            done.wait()
            return np.zeros(())

    thread = threading.Thread(target=buffer.add, args=(Slow(), 0, 0, 1, False, False))
    thread.start()
    inside.wait()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        buffer.close()
        os._exit(0)
    done.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    play(buffer, [1], start=1)
    assert len(buffer) == 2
