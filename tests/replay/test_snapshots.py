import copy
import errno
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch

from rlbuffers import Field, Hindsight, LossAdjusted, Prioritized, ReplayBuffer
from tests.replay.conftest import SCALARS, build, storage_options
from tests.replay.support.helpers import assert_same_batch, play, transitions
from tests.replay.support.world import GOALS, LAYOUTS, World

pytestmark = pytest.mark.filterwarnings("ignore:In .* steps, obs was not")


def distance(achieved, desired):
    return -(achieved - desired).abs().sum(-1)


KINDS = {
    "uniform": lambda: (LAYOUTS["nested"], {}),
    "prioritized": lambda: (LAYOUTS["stacked"], {"sampler": Prioritized(0.7, 0.5)}),
    "normalize_batch": lambda: (LAYOUTS["vector"], {"sampler": Prioritized(normalize="batch")}),
    "loss_adjusted": lambda: (LAYOUTS["vector"], {"sampler": LossAdjusted()}),
    "hindsight": lambda: (GOALS, {"relabel": Hindsight(distance), "n_step": 1}),
}


def make_world(storage, kind, seed=1):
    fields, options = KINDS[kind]()
    return World(storage, fields, seed, ring=14, **options)


def use(world):
    """Adds, draws and sets priorities, and returns the batch."""
    batch = world.run(2).buffer.sample(16)
    if world.buffer.sampler:
        world.buffer.update_priorities(batch.key, batch.reward)
    return batch


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_buffer_goes_on_like_the_original(storage, kind, tmp_path):
    original, twin = make_world(storage, kind), make_world("host", kind)
    for _ in range(8):
        use(original), use(twin)
    original.buffer.save(tmp_path / "saved")
    with storage_options(storage) as placed:
        twin.buffer = ReplayBuffer.load(tmp_path / "saved", **placed, relabel=twin.buffer.relabel)
    for _ in range(3 if storage == "interpreted" else 100):
        assert_same_batch(use(twin), use(original))
    assert twin.buffer.stats() == original.buffer.stats()
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_a_file_is_independent_of_the_storage(storage, tmp_path):
    world = make_world(storage, "uniform").run(30)
    world.buffer.save(tmp_path / "saved")
    world.buffer = ReplayBuffer.load(tmp_path / "saved", device="cpu")
    world.run(5).check_contents()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_copies_are_equal_and_apart(kind, duplicate):
    original, twin = make_world("host", kind), make_world("host", kind)
    use(original), use(twin)
    twin.buffer = duplicate(original.buffer)
    for _ in range(5):
        assert_same_batch(use(twin), use(original))


def test_a_state_dict_goes_back_in_place(storage, tmp_path):
    buffer = build(storage, 8, n_step=2, sampler=Prioritized())
    play(buffer, [1, 2])
    torch.save(buffer.state_dict(), tmp_path / "state")
    expected = buffer.sample(8)
    play(buffer, range(12), start=2)
    buffer.n_step, buffer.sampler.beta = 1, 1.0
    buffer.load_state_dict(torch.load(tmp_path / "state"))
    assert (len(buffer), buffer.n_step, buffer.sampler.beta) == (2, 2, 0.4)
    assert_same_batch(buffer.sample(8), expected)


def test_a_refused_state_changes_nothing():
    buffer, other = build("host"), build("host", 32, {**SCALARS, "obs": Field((2,), "float32")})
    play(buffer, [1, 2])
    damaged = buffer.state_dict()
    damaged["snapshot"][-12] ^= 1
    play(buffer, [4], start=2)
    with pytest.raises(ValueError, match="the checksum of its rows"):
        buffer.load_state_dict(damaged)
    with pytest.raises(
        ValueError, match=r"obs is Field\(\(2,\).* there .* capacity is 32 there and 64"
    ):
        buffer.load_state_dict(other.state_dict())
    assert transitions(buffer).reward == [1, 2, 4]


def test_a_state_with_other_weights_is_refused():
    saved = build("host", sampler=Prioritized(normalize="batch")).state_dict()
    with pytest.raises(ValueError, match=r"'normalize': 'batch'} there"):
        build("host", sampler=Prioritized()).load_state_dict(saved)


def test_saving_and_loading_ignore_torchs_default_device(tmp_path):
    world = make_world("host", "prioritized").run(5)
    with torch.device("meta"):
        world.buffer.save(tmp_path / "saved")
        world.buffer = ReplayBuffer.load(tmp_path / "saved", device="cpu")
    world.check_contents()


def test_only_used_rows_are_written(tmp_path):
    buffer = build("host", 1_000_000)
    buffer.save(tmp_path / "empty")
    play(buffer, [1, 2])
    buffer.save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 1000
    assert len(ReplayBuffer.load(tmp_path / "empty")) == 0


def test_a_full_disk_leaves_the_old_file(tmp_path):
    buffer = build("host")
    play(buffer, [1])
    buffer.save(tmp_path / "saved")
    play(buffer, [2], start=1)
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.fsync", side_effect=full), pytest.raises(OSError, match="No space"):
        buffer.save(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    assert len(ReplayBuffer.load(tmp_path / "saved")) == 1


@pytest.mark.parametrize(
    ("table", "place", "value", "what"),
    [
        ("marks", 1, 10**9, "keys"),
        ("marks", 0, 1, "live rows"),  # the first row has a frame, and no transition
        ("marks", 1, 16, "counts of transitions"),  # no longer live, but still counted
        ("rewards", 2, np.inf, "rewards"),
        ("open_steps", 0, 4, "open episodes"),
        ("added", 0, 1, "counts of transitions"),  # fewer than are held
    ],
)
def test_an_index_that_contradicts_itself_is_refused_despite_its_checksum(
    table, place, value, what
):
    buffer = build("host")
    play(buffer, [1, 2])
    index = buffer._storage.index
    (index.rings[table] if table in index.rings.dtype.names else vars(index)[table])[place] = value
    with pytest.raises(ValueError, match=f"its {what} are inconsistent"):
        copy.deepcopy(buffer)


def test_loading_many_small_rows_takes_little_beyond_the_buffer(tmp_path):
    steps = np.arange(2_000_000)
    data = (steps, steps, steps, steps + 1, False, True)
    buffer = ReplayBuffer.from_transitions(*data, sampler=Prioritized(), device="cpu")
    buffer.save(tmp_path / "saved")
    (tmp_path / "saved").chmod(0o600)
    buffer.save(tmp_path / "saved")
    tracemalloc.start()
    loaded = ReplayBuffer.load(tmp_path / "saved", device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6  # the index alone is 48 MB
    assert_same_batch(loaded.sample(100), buffer.sample(100))
    assert (tmp_path / "saved").stat().st_mode & 0o777 == 0o600
