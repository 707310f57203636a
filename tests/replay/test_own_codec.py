"""A codec is one class. This one keeps each frame of obs backwards, after a byte of its own."""

import numpy as np
import pytest

from rlbuffers import Field, Prioritized, ReplayBuffer
from rlbuffers.replay import jit
from rlbuffers.replay.store.codec import Codec
from tests.replay.support.helpers import assert_same_batch

FIELDS = {
    "obs": {"image": Field((3, 5), "uint8", stack=3), "state": Field((2,), "float32")},
    "action": Field((), "int64"),
}


def read_backwards(frame, stored, frame_bytes, upcoming):
    for i in range(frame_bytes):
        jit.copy_bytes(frame + i, stored + frame_bytes - i, 1)


class Backwards(Codec):
    def __init__(self, spec):
        super().__init__(spec, {leaf: 1 + leaf.frame_bytes for leaf in spec.schema.leaves["obs"]})

    def encode(self, journal, count, out):
        rows = out.payload.reshape(-1, self.format.row_bytes)[:count]
        for leaf in self.spec.schema.all_leaves:
            plain, stored = leaf.in_row(journal.rows[:count]), self.format.columns(leaf, rows)
            if leaf in self.format.encoded:
                stored[:, 0], stored[:, 1:] = 0xAB, plain[:, ::-1]
            else:
                stored[:] = plain
        return count, 0

    def cpu_decoder(self):
        return jit.decoder(read_backwards).address


def filled(**options):
    buffer = ReplayBuffer(
        40, FIELDS, num_envs=2, n_step=2, sampler=Prioritized(), device="cpu", seed=0, **options
    )
    random = np.random.default_rng(0)
    frames, states = (
        random.integers(256, size=(2, 40, 5), dtype=np.uint8),
        random.random((2, 40, 2)),
    )
    for t in range(30):
        obs, next_obs = ({"image": frames[:, i : i + 3], "state": states[:, i]} for i in (t, t + 1))
        buffer.add(obs, [t, -t], [t, 1], next_obs, [t % 7 == 6, False], [False, t % 11 == 10])
    return buffer


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_new_codec_draws_the_same_batches(on_disk, monkeypatch, tmp_path):
    place = {"storage": "disk", "directory": tmp_path} if on_disk else {}
    plain = filled(**place)
    monkeypatch.setattr("rlbuffers.replay.buffer.codec_for", lambda schema: Backwards)
    coded = filled(**place)
    image = coded._settings.schema.leaves["obs"][0]
    stored = coded._storage.codec.format.columns(image, coded._storage.engine.arena.numpy())
    assert set(stored[:, 0]) == {0xAB}

    assert_same_batch(coded.sample(64), plain.sample(64))
    assert_same_batch(coded.sample_sequences(8, 5), plain.sample_sequences(8, 5))
    assert coded.state_dict()["snapshot"].equal(plain.state_dict()["snapshot"])
    plain.save(tmp_path / "plain")
    assert_same_batch(ReplayBuffer.load(tmp_path / "plain", "cpu").sample(64), plain.sample(64))
